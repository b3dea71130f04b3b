//! The command line. Results go to stdout, and logs and progress to stderr.

mod client;
mod demo;
mod doctor;
mod generate;
mod init;
mod logging;
mod progress;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::config::Settings;
use crate::ops::{Answer, Request, text};
use crate::problem::Problem;

/// sysexits' EX_CONFIG. systemd does not restart after it.
const INVALID_CONFIGURATION: u8 = 78;
const DEFAULT_CONFIGS: [&str; 2] = ["keepwarm.toml", "/etc/keepwarm/keepwarm.toml"];

/// Keeps an application's hot Redis keys present and correct
#[derive(Parser)]
#[command(
    name = "keepwarm",
    version,
    after_help = "Exit codes: 0 success, 1 failure or \"no\", 2 usage, 78 invalid configuration."
)]
struct Arguments {
    /// The settings [default: ./keepwarm.toml, then /etc/keepwarm/keepwarm.toml]
    #[arg(
        short,
        long,
        global = true,
        value_name = "FILE",
        env = "KEEPWARM_CONFIG",
        hide_env_values = true,
        display_order = 100
    )]
    config: Option<PathBuf>,
    /// Give the result as JSON
    #[arg(long, global = true, display_order = 100)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run the daemon; SIGHUP or a saved file reloads, and SIGTERM finishes what is in flight
    Run,
    #[command(flatten)]
    Request(Request),
    /// Survey any Redis for expiry cliffs and other risks, and suggest a [cache] table
    Doctor(doctor::Doctor),
    /// Write a starting configuration
    Init(init::Init),
    /// Show readers with and without keepwarm, on private servers
    Demo(demo::Demo),
    /// Print the man page, shell completions or a JSON Schema
    Generate(generate::Generate),
}

pub fn main() -> ExitCode {
    // A task that died alone would leave a daemon that looks alive and keeps nothing.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let Arguments { config, json, command } = Arguments::parse();
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is what sqlx is built with here")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // A pass is mostly waiting, so more threads than this would only cost memory.
    let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .enable_all()
        .build()
        .expect("the runtime starts");
    let is_daemon = matches!(command, Command::Run);
    let result = runtime.block_on(run(command, config, json));
    // Freeing millions of keys one by one would only delay the exit.
    std::mem::forget(runtime);
    match result {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => fail(&error, json, is_daemon),
    }
}

/// Says whether the answer is yes.
async fn run(command: Command, config: Option<PathBuf>, json: bool) -> Result<bool> {
    let (answer, destination) = match command {
        Command::Run => {
            let settings = settings(config)?;
            logging::start(settings.log_format);
            return crate::daemon::run(settings).await.map(|()| true);
        }
        Command::Generate(generate) => return print(&generate.text()?).map(|()| true),
        Command::Request(request) => {
            let destination = request.destination().map(Path::to_owned);
            (client::ask(settings(config), request).await?, destination)
        }
        Command::Doctor(doctor) => (doctor.run(|| settings(config)).await?, None),
        Command::Init(init) => (init.run()?, None),
        Command::Demo(demo) => (demo.run().await?, None),
    };
    deliver(&answer, destination.as_deref(), json)?;
    Ok(answer.is_yes)
}

fn settings(chosen: Option<PathBuf>) -> Result<Settings, Problem> {
    // A file that this user may not see is reported as such, and not as missing.
    let default = || DEFAULT_CONFIGS.iter().map(PathBuf::from).find(|path| !matches!(path.try_exists(), Ok(false)));
    let remedy = "Run `keepwarm init` to write one, or name it with --config";
    Settings::load(&chosen.or_else(default).ok_or_else(|| {
        Problem::new(Path::new(DEFAULT_CONFIGS[0]), None, "there is no such file here or in /etc/keepwarm", remedy)
    })?)
}

fn deliver(answer: &Answer, destination: Option<&Path>, json: bool) -> Result<()> {
    let result = if json { serde_json::to_string_pretty(&answer.json)? + "\n" } else { text::safe(&answer.text) };
    match answer.attachment.as_ref().zip(destination) {
        Some((attachment, path)) if path == "-" => {
            note(result.trim_end());
            print(attachment)
        }
        Some((attachment, path)) => {
            print(&result)?;
            std::fs::write(path, attachment).with_context(|| format!("cannot write {}", path.display()))
        }
        None => print(&result),
    }
}

fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to stdout"),
    }
}

/// A line on stderr, which may have been closed.
fn note(line: &str) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

fn fail(error: &anyhow::Error, json: bool, is_daemon: bool) -> ExitCode {
    let problem = error.downcast_ref::<Problem>();
    let message = text::safe(&problem.map_or_else(|| format!("{error:#}"), Problem::to_string));
    if is_daemon && tracing::dispatcher::has_been_set() {
        tracing::error!("{message}");
    } else {
        note(&format!("error: {message}"));
    }
    if json {
        let _ = print(&format!("{:#}\n", serde_json::json!({ "error": message, "problem": problem })));
    }
    if problem.is_some() { INVALID_CONFIGURATION.into() } else { ExitCode::FAILURE }
}
