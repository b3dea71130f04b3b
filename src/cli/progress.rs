//! A long command's progress: a bar with an ETA on a terminal, and a plain line now and then elsewhere.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::ops::Progress;
use crate::ops::text::number;
use crate::time::{self, Millis};

/// A command that ends sooner shows nothing.
const FIRST: Duration = Duration::from_millis(300);
const BETWEEN_LINES: Duration = Duration::from_secs(2);

pub struct Meter {
    started: Instant,
    last_line: Instant,
    bar: Option<ProgressBar>,
}

impl Default for Meter {
    fn default() -> Self {
        Self { started: Instant::now(), last_line: Instant::now(), bar: None }
    }
}

impl Meter {
    pub fn show(&mut self, &Progress { ref label, done, total }: &Progress) {
        if self.started.elapsed() < FIRST {
            return;
        }
        let bar = self.bar.get_or_insert_with(|| {
            let style = ProgressStyle::with_template("{msg} [{wide_bar}] {human_pos} of {human_len}, ETA {eta}")
                .expect("a valid template");
            ProgressBar::new(total).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
        });
        bar.set_length(total);
        bar.set_message(label.clone());
        bar.set_position(done);
        if !std::io::stderr().is_terminal() && self.last_line.elapsed() >= BETWEEN_LINES {
            let left = (self.started.elapsed().as_millis() as u64 * total.saturating_sub(done)).checked_div(done);
            let eta = left
                .filter(|&left| left >= 1000)
                .map(|left| format!(", about {} left", time::human(left as Millis)))
                .unwrap_or_default();
            super::note(&format!("{label}: {} of {}{eta}", number(done), number(total)));
            self.last_line = Instant::now();
        }
    }
}
