//! Runs a request through the daemon if one is running, and otherwise on an engine of its own.

use std::sync::Arc;

use anyhow::{Result, bail};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use super::progress::Meter;
use crate::config::{Plan, Settings};
use crate::engine::{Basis, Engine, Role};
use crate::ops::{self, Answer, Message, Reporter, Request};
use crate::problem::Problem;
use crate::state::Folder;
use crate::time::{self, SECOND};

pub async fn ask(settings: Result<Settings, Problem>, mut request: Request) -> Result<Answer> {
    if let Request::Feed(feed) = &mut request {
        feed.attach_file()?;
    }
    let settings = match settings {
        Ok(settings) => settings,
        // A slip in keepwarm.toml must not take away `pause` and `status`.
        Err(problem) => match Folder::connect(&Settings::state_dir_in(&problem.file)).await {
            Ok(Some(daemon)) if !matches!(request, Request::Check(_)) => {
                super::note(&format!("warning: {problem} The daemon keeps its last good settings."));
                return through_daemon(daemon, &request).await;
            }
            _ => bail!(problem),
        },
    };
    match &mut request {
        Request::Check(check) if check.offline => return ops::check_offline(&settings).await,
        Request::Check(check) => check.config = settings.document.path.clone(),
        _ => {}
    }
    let (folder, started, mut has_said) = (settings.state_dir.clone(), time::now(), false);
    loop {
        if let Some(daemon) = Folder::connect(&folder).await? {
            return through_daemon(daemon, &request).await;
        } else if matches!(request, Request::Status) {
            bail!(
                "no daemon is running with the state folder {}, so nothing keeps the keys. Start it with `systemctl start keepwarm` or `keepwarm run`",
                folder.display()
            );
        } else if let Some(folder) = Folder::try_lock(&folder)? {
            return alone(Arc::new(settings), folder, request).await;
        } else if time::now() - started > SECOND && !std::mem::replace(&mut has_said, true) {
            super::note("waiting for another keepwarm command, since they share one budget");
        }
        time::sleep(SECOND / 20).await;
    }
}

async fn through_daemon(mut daemon: UnixStream, request: &Request) -> Result<Answer> {
    daemon.write_all((serde_json::to_string(request)? + "\n").as_bytes()).await?;
    let (mut messages, mut meter) = (BufReader::new(daemon).lines(), Meter::default());
    loop {
        // `status` does no I/O, so silence there is an answer too.
        let patience = time::duration(if matches!(request, Request::Status) { 10 * SECOND } else { time::NEVER });
        let Ok(line) = tokio::time::timeout(patience, messages.next_line()).await else {
            bail!("the daemon does not answer. Restart it")
        };
        let Ok(Some(line)) = line else { bail!("the daemon stopped before it answered. Run the command again") };
        match serde_json::from_str(&line)? {
            Message::Progress(progress) => meter.show(&progress),
            Message::Answer(answer) => return Ok(answer),
            Message::Problem(problem) => bail!(problem),
            Message::Error(error) => bail!(error),
        }
    }
}

async fn alone(settings: Arc<Settings>, folder: Folder, request: Request) -> Result<Answer> {
    let engine = Engine::new(settings.clone(), folder, Role::OneShot).await?;
    if let Some(basis) = request.basis() {
        let prepared = async { engine.prepare(settings.clone(), Plan::load(&settings)?, basis).await }.await;
        let world = match prepared {
            Err(error)
                if basis != Basis::Fresh
                    && let Some(world) = engine.last_good().await =>
            {
                super::note(&format!("warning: {error:#} Using the last good plan."));
                world
            }
            prepared => prepared?,
        };
        engine.install(world).await?;
    }
    let ((reporter, mut progress), mut meter) = (Reporter::new(), Meter::default());
    let show_progress = async {
        while progress.changed().await.is_ok() {
            meter.show(&progress.borrow());
        }
        std::future::pending().await
    };
    // Stored as it is confirmed, so that little is left for the end. A failure shows again there.
    let (saver, is_saving) = (engine.clone(), request.is_long());
    tokio::spawn(async move {
        while is_saving && saver.save().await.is_ok() {
            time::sleep(SECOND / 4).await;
        }
    });
    let answer = tokio::select! {
        answer = request.run(&engine, &reporter) => answer,
        never = show_progress => never,
    };
    if let Err(error) = engine.stop().await {
        super::note(&format!("warning: {error:#}"));
    }
    answer
}
