//! `keepwarm run`: wiring, reload, signals and systemd.

mod announce;
mod chores;
mod control;
mod dips;
mod history;
mod inputs;
mod leader;
mod monitor;
mod pressure;
mod reload;
mod writers;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use crate::calendar::Alarm;
use crate::config::Settings;
use crate::engine::{Engine, Role};
use crate::state::Folder;
use crate::time::{self, SECOND};
use reload::Reloader;

pub async fn run(settings: Settings) -> Result<()> {
    // Before anything slow, since an unhandled SIGHUP would end the process.
    let [mut hangup, mut terminate, mut interrupt] =
        [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let mut stop = std::pin::pin!(stop);
    let (engine, reloader, mut tasks) = tokio::select! {
        started = start(Arc::new(settings)) => started?,
        () = &mut stop => return Ok(()),
    };
    let world = engine.world();
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        caches = world.plan.caches.len(),
        rules = world.plan.rules.len(),
        "started"
    );
    drop(world);
    notify(&[NotifyState::Ready]);

    let result = loop {
        tokio::select! {
            () = &mut stop => break Ok(()),
            _ = hangup.recv() => reloader.request(),
            Some(ended) = tasks.join_next() => break ended?,
        }
    };
    notify(&[NotifyState::Stopping]);
    tracing::info!("stopping");
    engine.folder.stop_listening();
    // The background work goes on meanwhile: it renews the lease.
    let saved = engine.stop().await;
    tasks.shutdown().await;
    leader::resign(&engine).await;
    if let Err(error) = saved.and(monitor::save(&engine).await) {
        tracing::error!("the last state was not stored: {error:#}");
    }
    result
}

async fn start(settings: Arc<Settings>) -> Result<(Arc<Engine>, Arc<Reloader>, JoinSet<Result<()>>)> {
    let folder = own_folder(&settings).await?;
    let engine = Engine::new(settings.clone(), folder, Role::Starting).await?;
    let http = match &settings.http {
        Some(http) => Some(crate::api::Server::bind(http).await?),
        None => None,
    };
    let reloader = Reloader::start(&engine).await?;
    let socket = engine
        .folder
        .listen()
        .with_context(|| format!("cannot open the control socket in {}", engine.folder.path().display()))?;

    let mut tasks = JoinSet::new();
    tasks.spawn(reloader.clone().watch());
    tasks.spawn(control::serve(socket, engine.clone(), reloader.clone()));
    tasks.spawn(leader::campaign(engine.clone()));
    tasks.spawn(follow_calendar(engine.clone()));
    tasks.spawn(chores::supervise(engine.clone()));
    tasks.spawn(monitor::sample(engine.clone()));
    tasks.spawn(announce::announce(engine.clone()));
    tasks.spawn(monitor::persist(engine.clone()));
    tasks.spawn(inputs::rank(engine.clone()));
    if let Some(http) = http {
        tasks.spawn(http.serve(engine.clone()));
    }
    Ok((engine, reloader, tasks))
}

/// Waits for a one-shot command, or a daemon that is stopping, to let go of the state folder.
async fn own_folder(settings: &Settings) -> Result<Folder> {
    let path = &settings.state_dir;
    for attempt in 0u64.. {
        if let Some(folder) = Folder::try_lock(path)? {
            return Ok(folder);
        } else if Folder::connect(path).await?.is_some() {
            break;
        } else if attempt % 100 == 0 {
            tracing::info!("waiting for another keepwarm command to finish with {}", path.display());
            notify(&[NotifyState::ExtendTimeoutUsec(30_000_000)]);
        }
        time::sleep(SECOND / 10).await;
    }
    bail!("a daemon is already running with the state folder {}", path.display())
}

/// The alarm rings at each edge. The tick in between notices a suspend or a clock step, after which the rules are
/// simply worked out again for the new time.
async fn follow_calendar(engine: Arc<Engine>) -> Result<()> {
    let (mut alarm, mut worlds) = (Alarm::start().await?, engine.worlds());
    loop {
        if time::follow_wall_clock() {
            tracing::warn!("the clock has jumped; checking every key");
            alarm.set(None).await?;
            engine.world().keepers.values().for_each(|keeper| keeper.edit().survey());
        }
        // In this order, an edge that passes in between is either applied or still rung.
        let next = engine.next_edge();
        engine.apply_rules();
        alarm.set(next).await?;
        tokio::select! {
            () = alarm.rung() => {}
            _ = worlds.changed() => {}
            () = time::sleep(SECOND) => {}
        }
    }
}

/// Does nothing outside systemd.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        tracing::debug!("systemd was not notified: {error}");
    }
}
