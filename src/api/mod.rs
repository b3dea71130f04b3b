//! The HTTP front: metrics, health, the status page, stats intake and read-through.

mod access;
mod memory;
mod metrics;
mod page;
mod read_through;

use std::sync::Arc;

use anyhow::{Context, Result};
use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router, middleware};
use tokio::net::TcpListener;

use crate::config::{Http, StatsInput};
use crate::engine::Engine;
use crate::ops::Status;
use crate::time::{Millis, SECOND};
use access::Access;

const MAX_BODY_BYTES: usize = 8 << 20;
/// How old the counts of a very large cache may be.
const COUNTS_AGE: Millis = 5 * SECOND;

pub struct Server {
    listener: TcpListener,
    access: Arc<Access>,
}

impl Server {
    pub async fn bind(settings: &Http) -> Result<Self> {
        let access = Arc::new(Access::new(settings)?);
        let listener = TcpListener::bind(settings.listen)
            .await
            .with_context(|| format!("cannot listen on {}. Choose another under [http]", settings.listen))?;
        Ok(Self { listener, access })
    }

    pub async fn serve(self, engine: Arc<Engine>) -> Result<()> {
        let keys = get(read_through::get).with_state(Arc::new(read_through::ReadThrough::new(engine.clone())));
        let router = Router::new()
            .merge(page::routes())
            .route("/metrics", get(metrics::get))
            .route("/healthz", get(health))
            .route("/readyz", get(readiness))
            .route("/v1/stats", post(take_stats).layer(DefaultBodyLimit::max(MAX_BODY_BYTES)))
            .route("/v1/keys/{*key}", keys)
            .layer(middleware::from_fn_with_state(self.access, access::check))
            .with_state(engine);
        Ok(axum::serve(self.listener.tap_io(|stream| _ = stream.set_nodelay(true)), router).await?)
    }
}

fn plain(status: StatusCode, text: impl std::fmt::Display) -> Response {
    (status, format!("{text}\n")).into_response()
}

/// Fails only when a restart would help.
async fn health(State(engine): State<Arc<Engine>>) -> Response {
    match Status::of(&engine, COUNTS_AGE).is_stalled {
        true => plain(StatusCode::SERVICE_UNAVAILABLE, "stalled"),
        false => plain(StatusCode::OK, "ok"),
    }
}

/// It needs no token, so it says no more than yes or no.
async fn readiness(State(engine): State<Arc<Engine>>) -> Response {
    match Status::of(&engine, COUNTS_AGE).is_ready() {
        true => plain(StatusCode::OK, "ready"),
        false => plain(StatusCode::SERVICE_UNAVAILABLE, "not ready; `keepwarm status` says why"),
    }
}

async fn take_stats(State(engine): State<Arc<Engine>>, body: Result<Bytes, BytesRejection>) -> Response {
    let lines = match body {
        Ok(lines) => lines,
        Err(error) if error.status() == StatusCode::PAYLOAD_TOO_LARGE => {
            return plain(error.status(), "the body is larger than the limit of 8 MiB; send it in parts");
        }
        Err(error) => return error.into_response(),
    };
    let world = engine.world();
    let sample_rate = world
        .settings
        .stats
        .values()
        .find(|stats| matches!(stats.input, StatsInput::Http))
        .map_or(1.0, |stats| stats.sample_rate);
    let counted = tokio::task::block_in_place(|| {
        let mut intake = engine.intake.lock();
        let before = intake.received;
        intake.record_lines(&lines, None, sample_rate);
        intake.received.since(before)
    });
    Json(counted).into_response()
}
