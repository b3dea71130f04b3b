//! The benchmarks, on real servers. Name some to run only those: `scripts/bench load steady`.
//!
//! `BENCH_KEYS` (1,000,000) and `BENCH_ROUNDS` (3) set their size.

#[path = "../../tests/support/mod.rs"]
mod support;

mod baselines;
mod catalog;
mod load;
mod profile;
mod reactions;
mod replay;
mod running;
mod wide;

const BENCHMARKS: [(&str, fn()); 14] = [
    ("load", load::against_baselines),
    ("profile", profile::shares),
    ("mariadb", load::on_mariadb),
    ("cluster", load::on_a_cluster),
    ("neighbours", load::effect_on_others),
    ("steady", running::steady_state),
    ("commands", running::commands),
    ("http", running::http),
    ("switch", reactions::switch),
    ("reactions", reactions::reactions),
    ("wide", wide::inputs),
    ("scale", wide::scale),
    ("coverage", replay::coverage),
    ("replay", replay::replay),
];

fn main() {
    let chosen: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if let Some(unknown) = chosen.iter().find(|name| BENCHMARKS.iter().all(|(known, _)| known != name)) {
        panic!("there is no benchmark {unknown}. There are: {}", BENCHMARKS.map(|(name, _)| name).join(", "));
    }
    for (name, run) in
        BENCHMARKS.iter().filter(|(name, _)| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name))
    {
        println!("\n## {name}");
        run();
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn keys() -> u64 {
    setting("BENCH_KEYS", 1_000_000)
}

fn rounds() -> u64 {
    setting("BENCH_ROUNDS", 3)
}

fn timed<T>(work: impl FnOnce() -> T) -> f64 {
    let started = std::time::Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() as f64 * share) as usize).min(sorted.len() - 1)]
}

/// The median, with the least and the greatest.
fn spread(values: &[f64], digits: usize) -> String {
    let [least, median, greatest] = [0.0, 0.5, 1.0].map(|share| quantile(values, share));
    format!("{median:.digits$} ({least:.digits$} to {greatest:.digits$})")
}

fn report(what: &str, figure: impl std::fmt::Display) {
    println!("{what:62} {figure}");
}
