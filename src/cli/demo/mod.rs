//! `keepwarm demo`: the same readers without and with the real daemon, on a private Redis and an SQLite shop.

mod shop;

use std::fmt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

use super::{client, note};
use crate::config::Settings;
use crate::ops::text::{self, number};
use crate::ops::{Answer, Request};
use crate::time::{self, SECOND};
use shop::{Measured, PRODUCTS, READERS, Shop, TTL_SECONDS};

#[derive(clap::Args)]
pub struct Demo {
    /// How long each half runs
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(i64).range(1..=3600))]
    seconds: i64,
    /// The Redis server to start
    #[arg(long, default_value = "redis-server", value_name = "PROGRAM")]
    redis_server: String,
}

#[derive(Serialize)]
struct Comparison {
    without: Measured,
    with: Measured,
}

impl Demo {
    pub async fn run(self) -> Result<Answer> {
        let folder = tempfile::Builder::new().prefix("keepwarm-demo-").tempdir()?;
        let (mut interrupt, mut terminate, mut children) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?, Vec::new());
        let result = tokio::select! {
            result = self.show(folder.path(), &mut children) => result,
            _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
            _ = terminate.recv() => Err(anyhow::anyhow!("interrupted")),
        };
        for child in children.iter_mut().rev() {
            child.kill().await?;
        }
        Ok(Answer::new(&result?, true))
    }

    async fn show(&self, folder: &Path, children: &mut Vec<Child>) -> Result<Comparison> {
        let start = |command: &mut Command| {
            command.current_dir(folder).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let redis =
            start(Command::new(&self.redis_server).args(["--port", "0", "--unixsocket", "redis.sock", "--save", ""]));
        children.push(redis.with_context(|| {
            format!("cannot start {}. Install Redis, such as with `apt install redis-server`", self.redis_server)
        })?);
        let shop = Shop::open(folder).await?;
        note(&format!(
            "{READERS} cache-aside readers ask for {} products, whose keys live for {TTL_SECONDS}s.",
            number(PRODUCTS)
        ));
        note(&format!("Without keepwarm, for {}s...", self.seconds));
        let without = shop.serve(self.seconds * SECOND).await?;

        let config = shop.configure_keepwarm(folder)?;
        // The operator's own KEEPWARM_ variables would point the daemon at real servers.
        children
            .push(start(Command::new(std::env::current_exe()?).env_clear().arg("--config").arg(&config).arg("run"))?);
        let status = async || {
            let settings = Settings::parse(crate::config::Document::read(&config)?, std::iter::empty());
            anyhow::Ok(client::ask(settings, Request::Status).await?.json)
        };
        let give_up_at = time::now() + 30 * SECOND;
        let before = loop {
            match status().await {
                Ok(status) if status["caches"][0]["absent"] == 0 && status["caches"][0]["unconfirmed"] == 0 => {
                    break status;
                }
                status => ensure!(time::now() < give_up_at, "the daemon did not warm the keys: {status:?}"),
            }
            time::sleep(SECOND / 20).await;
        };
        note(&format!("With keepwarm, for {}s...", self.seconds));
        let mut with = shop.serve(self.seconds * SECOND).await?;
        let after = status().await?;
        let grown =
            |counter: &str| Some(after["sources"][0][counter].as_u64()? - before["sources"][0][counter].as_u64()?);
        with.queries += grown("queries").context("the daemon gave no count of queries")?;
        with.rows += grown("ids_read").context("the daemon gave no count of ids")?;
        Ok(Comparison { without, with })
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let row = |(name, measured): (&str, &Measured)| {
            let counts = [measured.reads, measured.misses, measured.queries, measured.rows].map(number);
            [vec![name.to_owned()], counts.to_vec(), vec![format!("{:.1} ms", measured.p99_ms)]].concat()
        };
        let heading = ["", ">reads", ">misses", ">database queries", ">ids read", ">p99"];
        text::table(f, &heading, [("without keepwarm", &self.without), ("with keepwarm", &self.with)].map(row))?;
        writeln!(f, "The database's figures include keepwarm's own batched reads.")
    }
}
