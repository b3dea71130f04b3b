//! Whose CPU time a load takes. The machine must be otherwise idle.

use crate::catalog::Catalog;
use crate::support::*;
use crate::{baselines, keys, quantile, report, rounds, timed};

/// The sum of some numbered fields of a file in /proc, which counts in hundredths of a second.
fn seconds_in(file: &str, fields: &[usize]) -> f64 {
    let text = std::fs::read_to_string(file).unwrap();
    let words: Vec<&str> = text.split_whitespace().collect();
    fields.iter().map(|&field| words[field].parse::<f64>().unwrap() / 100.0).sum()
}

/// So far: the whole machine's, Redis's, and that of the commands that have ended.
fn cpu_seconds(redis: &Redis) -> [f64; 3] {
    [seconds_in("/proc/stat", &[1, 2, 3, 6, 7]), redis.process.cpu_seconds(), seconds_in("/proc/self/stat", &[15, 16])]
}

pub fn shares() {
    let catalog = Catalog::new(Kind::Postgres, keys());
    let (warm, pipe): (&dyn Fn(), &dyn Fn()) = (&|| drop(catalog.ok("warm")), &|| baselines::pipe(&catalog));
    let steps =
        [("a cold warm", warm), ("a present warm", warm), ("the pipe", pipe), ("a present warm, every TTL due", warm)];
    let mut runs = steps.map(|_| Vec::new());
    for _ in 0..rounds() {
        catalog.empty();
        for ((_, work), runs) in steps.iter().zip(&mut runs) {
            let (before, wall, after) = (cpu_seconds(&catalog.redis), timed(work), cpu_seconds(&catalog.redis));
            let [machine, redis, client] = [0, 1, 2].map(|part| after[part] - before[part]);
            runs.push([wall, redis, machine - redis - client, client]);
            catalog.change_one_percent();
        }
    }
    report("median seconds: elapsed; CPU of Redis, database, client", "");
    for ((name, _), runs) in steps.iter().zip(runs) {
        let median =
            |part: usize| format!("{:5.1}", quantile(&runs.iter().map(|run| run[part]).collect::<Vec<_>>(), 0.5));
        report(name, [0, 1, 2, 3].map(median).join(" "));
    }
}
