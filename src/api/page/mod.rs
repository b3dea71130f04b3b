//! The read-only status page, and the JSON that it draws.

use std::sync::Arc;

use axum::extract::State;
use axum::http::header;
use axum::routing::get;
use axum::{Json, Router};
use jiff::Timestamp;
use serde::Serialize;

use super::COUNTS_AGE;
use crate::calendar::Window;
use crate::engine::{Engine, Event, Sample};
use crate::ops::{HotKey, Status, hottest};
use crate::time::Millis;

#[derive(Serialize)]
struct Snapshot {
    #[serde(flatten)]
    status: Status,
    now: Timestamp,
    timeline: Vec<Track>,
    samples: Vec<Sample>,
    events: Vec<Event>,
    hottest: Vec<HotKey>,
}

#[derive(Serialize)]
struct Track {
    rule: String,
    lead_ms: Millis,
    windows: Vec<Window>,
}

pub fn routes() -> Router<Arc<Engine>> {
    let asset =
        |media_type: &'static str, text: &'static str| get(async move || ([(header::CONTENT_TYPE, media_type)], text));
    Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("index.html")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("page.js")))
        .route("/v1/status", get(snapshot))
}

async fn snapshot(State(engine): State<Arc<Engine>>) -> Json<Snapshot> {
    let (now, world) = (Timestamp::now(), engine.world());
    let timeline = world.plan.rules.values().map(|rule| Track {
        rule: rule.name.clone(),
        lead_ms: rule.calendar.lead,
        windows: rule.calendar.coming(now).take(50).collect(),
    });
    let (status, hottest) = (Status::of(&engine, COUNTS_AGE), hottest(&engine, None, 10));
    let vitals = engine.vitals.lock();
    let (samples, events) = (vitals.samples.iter().cloned().collect(), vitals.events.iter().rev().cloned().collect());
    Json(Snapshot { status, now, timeline: timeline.collect(), samples, events, hottest })
}
