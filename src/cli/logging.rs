//! The daemon's log, on stderr.

use std::fmt;
use std::io::IsTerminal;

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::config::LogFormat;

/// Only keepwarm's own events are logged, whatever the level: a library's could quote a URL or a value.
pub fn start(format: LogFormat) {
    let level = std::env::var("KEEPWARM_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    let is_terminal = std::io::stderr().is_terminal();
    let layer = match format {
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
        LogFormat::Text if !is_terminal && std::env::var_os("JOURNAL_STREAM").is_some() => {
            layer.with_ansi(false).event_format(Journal).boxed()
        }
        LogFormat::Text => layer.with_ansi(is_terminal).boxed(),
    };
    tracing_subscriber::registry().with(layer.with_filter(Targets::new().with_target("keepwarm", level))).init();
}

/// The journal adds the time itself, and takes the priority from a prefix.
struct Journal;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Journal {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let priority = match *event.metadata().level() {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        write!(writer, "<{priority}>")?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}
