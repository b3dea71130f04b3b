//! `warm` beside the baselines, alternating on the same data. Times are of whole commands, start-up included.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::catalog::{Catalog, LIFTED};
use crate::support::*;
use crate::{baselines, keys, quantile, report, rounds, spread, timed};

/// Keys each second, by method, for each round.
#[derive(Default)]
struct Speeds(BTreeMap<&'static str, Vec<f64>>);

impl Speeds {
    fn add(&mut self, method: &'static str, speed: f64) {
        self.0.entry(method).or_default().push(speed);
    }

    fn print(&self, ratios: &[(&str, &str)]) {
        self.0.iter().for_each(|(method, speeds)| report(&format!("{method}, keys/s"), spread(speeds, 0)));
        for (method, baseline) in ratios {
            let each_round: Vec<f64> =
                self.0[method].iter().zip(&self.0[baseline]).map(|(own, other)| own / other).collect();
            report(&format!("{method} against {baseline}"), spread(&each_round, 2));
        }
    }
}

const AGAINST_THE_PIPE: [(&str, &str); 4] = [
    ("cold warm", "the pipe, cold"),
    ("present warm", "the pipe, present"),
    ("present warm, every TTL due", "the pipe, present"),
    ("daemon with version", "the pipe, present"),
];

fn round(catalog: &Catalog, speeds: &mut Speeds) {
    let count = catalog.ids.len();
    catalog.use_version(false, "");
    catalog.empty();
    speeds.add("the pipe, cold", catalog.speed(count, || baselines::pipe(catalog)));
    catalog.empty();
    speeds.add("cold warm", catalog.speed(count, || catalog.ok("warm")));
    catalog.change_one_percent();
    speeds.add("present warm", catalog.speed(count, || catalog.ok("warm")));
    catalog.change_one_percent();
    speeds.add("the pipe, present", catalog.speed(count, || baselines::pipe(catalog)));
    // The pipe has left each key with less than its ttl.
    catalog.change_one_percent();
    speeds.add("present warm, every TTL due", catalog.speed(count, || catalog.ok("warm")));

    catalog.use_version(true, "");
    let mut daemon = catalog.start();
    catalog.ok("warm");
    catalog.change_one_percent();
    speeds.add("daemon with version", catalog.speed(count, || catalog.ok("warm")));
    daemon.stop();
}

pub fn against_baselines() {
    let (catalog, mut speeds) = (Catalog::new(Kind::Postgres, keys()), Speeds::default());
    for _ in 0..rounds() {
        round(&catalog, &mut speeds);
        // These two are slow, and no faster for each key on more of them.
        let (fifth, twentieth) = (catalog.ids.len() / 5, catalog.ids.len() / 20);
        catalog.empty();
        speeds.add("Python", catalog.speed(fifth, || baselines::python(&catalog, fifth)));
        catalog.empty();
        speeds
            .add("a lock for each key", catalog.speed(twentieth, || baselines::lock_for_each_key(&catalog, twentieth)));
    }
    speeds
        .print(&[&AGAINST_THE_PIPE[..], &[("cold warm", "Python"), ("present warm", "a lock for each key")]].concat());
    report("bytes in a value", catalog.redis.ask::<u64>(&format!("STRLEN product:{}", catalog.ids[0])));
}

pub fn on_mariadb() {
    let (catalog, mut speeds) = (Catalog::new(Kind::MariaDb, keys()), Speeds::default());
    (0..rounds()).for_each(|_| round(&catalog, &mut speeds));
    speeds.print(&AGAINST_THE_PIPE);
}

pub fn on_a_cluster() {
    let (catalog, cluster, mut speeds) = (Catalog::new(Kind::Postgres, keys()), Cluster::start(0), Speeds::default());
    for _ in 0..rounds() {
        for (setting, cold, present) in [
            (format!("url = {:?}", catalog.redis.url()), "one node, cold", "one node, present"),
            (cluster.setting(), "cluster, cold", "cluster, present"),
        ] {
            catalog.empty();
            cluster.nodes.iter().for_each(|node| node.run("FLUSHALL"));
            catalog.configure(&setting, &catalog.db.url, LIFTED);
            speeds.add(cold, keys() as f64 / timed(|| catalog.ok("warm")));
            catalog.change_one_percent();
            speeds.add(present, keys() as f64 / timed(|| catalog.ok("warm")));
        }
    }
    catalog.ok("ready all --verify");
    speeds.print(&[("cluster, cold", "one node, cold"), ("cluster, present", "one node, present")]);
}

/// What the application's readers and Redis's replicas feel.
pub fn effect_on_others() {
    let catalog = Catalog::new(Kind::Postgres, keys());
    let (warm, pipe): (&dyn Fn(), &dyn Fn()) = (&|| drop(catalog.ok("warm")), &|| baselines::pipe(&catalog));
    for (name, is_cold, work) in
        [("the pipe", true, pipe), ("a cold warm", true, warm), ("a present warm", false, warm)]
    {
        if is_cold {
            catalog.empty()
        } else {
            catalog.change_one_percent()
        }
        catalog.redis.run("CONFIG RESETSTAT");
        let latencies = beside_a_reader(&catalog.redis, work);
        report(
            &format!("a reader's p50 and p99 during {name}, ms"),
            format!("{:.2}, {:.2}", quantile(&latencies, 0.5) * 1000.0, quantile(&latencies, 0.99) * 1000.0),
        );
        let stats: String = catalog.redis.ask("INFO latencystats");
        let p99 = |line: &str| {
            Some((
                line.split("p99=").nth(1)?.split(',').next()?.parse::<f64>().ok()?,
                line.strip_prefix("latency_percentiles_usec_")?.split(':').next()?.to_owned(),
            ))
        };
        let slowest = stats
            .lines()
            .filter_map(p99)
            .filter(|(_, command)| ["evalsha", "mget", "set", "exists"].contains(&command.as_str()))
            .max_by(|a, b| a.0.total_cmp(&b.0));
        slowest.into_iter().for_each(|(micros, command)| {
            report(
                "  the highest p99 for which a command blocks Redis, ms",
                format!("{:.2} ({command})", micros / 1000.0),
            )
        });
    }
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", catalog.redis.port));
    within(120.0, "replication", || replica.ask::<String>("INFO replication").contains("link_status:up"));
    for (name, work) in [("a present warm", warm), ("the pipe", pipe)] {
        catalog.change_one_percent();
        let before = catalog.redis.stat("master_repl_offset");
        work();
        report(
            &format!("replication bytes for each key, {name}"),
            (catalog.redis.stat("master_repl_offset") - before) / keys(),
        );
    }
}

fn beside_a_reader(redis: &Redis, work: &dyn Fn()) -> Vec<f64> {
    let (is_done, mut connection) = (AtomicBool::new(false), redis.connect());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let read = || {
                sleep(0.002);
                (!is_done.load(Relaxed))
                    .then(|| timed(|| redis::cmd("GET").arg("product:1").exec(&mut connection).unwrap()))
            };
            std::iter::from_fn(read).collect()
        });
        work();
        is_done.store(true, Relaxed);
        reader.join().unwrap()
    })
}
