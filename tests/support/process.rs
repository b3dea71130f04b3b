//! A child process that is signalled by its id, and ended when it is dropped.

use std::ffi::OsStr;
use std::fs::File;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub struct Process {
    child: Child,
    log: PathBuf,
    /// The signal that ends it and its own children.
    fatal: &'static str,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path, fatal: &'static str) -> Self {
        let file = File::options().create(true).append(true).open(log).unwrap();
        let child = command.stdin(Stdio::null()).stdout(file.try_clone().unwrap()).stderr(file).spawn();
        Self { child: child.unwrap_or_else(|error| missing(command.get_program(), &error)), log: log.to_owned(), fatal }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, name: &str) {
        output_of(Command::new("kill").args(["-s", name, &self.id().to_string()]));
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn wait(&mut self) -> Option<i32> {
        super::eventually("the process ends", || self.has_ended());
        self.child.wait().unwrap().code()
    }

    pub fn kill(&mut self) {
        if !self.has_ended() {
            self.signal("CONT");
            self.signal(self.fatal);
            self.child.wait().unwrap();
        }
    }

    /// For a process that is never dropped: ends it and removes its folder once this process has gone.
    pub fn end_at_exit(&self, folder: &Path) {
        let script = format!("read -r _; kill -s {} {}; sleep 1; rm -rf \"$0\"", self.fatal, self.id());
        let reaper = Command::new("sh")
            .args(["-c", &script])
            .arg(folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        std::mem::forget(reaper.unwrap());
    }

    /// A line of /proc/PID/status, such as `VmRSS`, in megabytes.
    pub fn memory(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
    }

    pub fn cpu_seconds(&self) -> f64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.id())).unwrap();
        stat.rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<f64>().unwrap() / 100.0)
            .sum()
    }

    pub fn descriptors(&self) -> usize {
        std::fs::read_dir(format!("/proc/{}/fd", self.id())).unwrap().count()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A benchmark's servers each get a session, as services do. Linux can share the CPU out by session, and Redis would
/// then divide one share with its client while each PostgreSQL backend, which starts a session, had a whole one.
pub fn server_command(program: impl AsRef<OsStr>) -> Command {
    if env!("CARGO_CRATE_NAME") != "speed" {
        return Command::new(program);
    }
    // Ctrl-C does not reach another session.
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL", "setsid"]).arg(program);
    command
}

fn missing(program: &OsStr, error: &std::io::Error) -> ! {
    panic!("cannot run {program:?}: {error}. scripts/test installs what the tests need")
}

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| missing(command.get_program(), &error));
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

/// Below the kernel's range for outgoing connections, so that it stays free. So is the cluster bus's, 10000 above it.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    loop {
        let port = (12_000 + (std::process::id() % 10 * 1000 + NEXT.fetch_add(1, Relaxed)) % 10_000) as u16;
        if [port, port + 10_000].iter().all(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()) {
            return port;
        }
    }
}
