//! The Lua scripts. Each touches only its `KEYS`.

use std::sync::LazyLock;

use redis::Cmd;

pub struct Script {
    pub source: &'static str,
    sha: String,
}

macro_rules! script {
    ($($file:literal),+) => {
        LazyLock::new(|| Script::new(concat!($(include_str!(concat!("lua/", $file, ".lua"))),+)))
    };
}

pub static EXPIRIES: LazyLock<Script> = script!("prelude", "expiries");
pub static SNAPSHOT: LazyLock<Script> = script!("prelude", "contents", "snapshot");
pub static EXTEND: LazyLock<Script> = script!("prelude", "extend");
pub static COMMIT: LazyLock<Script> = script!("prelude", "contents", "commit");
pub static LEASE: LazyLock<Script> = script!("lease");

impl Script {
    fn new(source: &'static str) -> Self {
        Self { source, sha: sha1_smol::Sha1::from(source).digest().to_string() }
    }

    /// An EVALSHA with its keys, ready for arguments.
    pub fn command(&self, keys: &[&str]) -> Cmd {
        let mut command = Cmd::with_capacity(keys.len() + 8, keys.len() * 64 + 64);
        command.arg("EVALSHA").arg(&self.sha).arg(keys.len()).arg(keys);
        command
    }

    /// The same call with the script's text, which also teaches it to the server.
    pub fn spell_out(command: &Cmd) -> Option<Cmd> {
        let mut arguments = command
            .args_iter()
            .filter_map(|argument| if let redis::Arg::Simple(bytes) = argument { Some(bytes) } else { None });
        let sha = arguments.nth(1)?;
        let script =
            [&EXPIRIES, &SNAPSHOT, &EXTEND, &COMMIT, &LEASE].into_iter().find(|script| script.sha.as_bytes() == sha)?;
        Some(redis::cmd("EVAL").arg(script.source).arg(arguments.collect::<Vec<_>>()).take())
    }
}
