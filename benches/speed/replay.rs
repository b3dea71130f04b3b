//! Real traffic. `BENCH_TRACE` names an xz-compressed trace of big-endian 32-bit key numbers, such as cache2k's orm-busy.

use std::collections::{HashMap, HashSet};

use keepwarm::config::Hot;
use keepwarm::stats::Heat;

use crate::report;
use crate::support::*;

const WINDOW: usize = 50_000;
const TOP: usize = 1000;

fn trace() -> Option<Vec<u32>> {
    let Some(path) = std::env::var_os("BENCH_TRACE") else {
        println!("Not run: BENCH_TRACE names no trace.");
        return None;
    };
    let bytes = std::process::Command::new("xz").arg("-dc").arg(path).output().unwrap().stdout;
    // The numbers are sparse, and each needs a row, so they are counted anew in order of appearance.
    let mut ids = HashMap::new();
    let id_of = |number: &[u8; 4]| {
        let next = ids.len() as u32;
        *ids.entry(*number).or_insert(next)
    };
    Some(bytes.as_chunks().0.iter().map(id_of).collect())
}

/// The share of each window that the keys chosen before it cover, from a 1% sample. The trace has no times, so it is
/// played at several speeds.
pub fn coverage() {
    let Some(trace) = trace() else { return };
    for window_ms in [500, 1000, 5000, 10_000, 60_000] {
        let covered = |seed| {
            let (mut heat, mut rng, mut covered) =
                (Heat::new(Hot { top: TOP, min_rate: 0.0, half_life: 300_000 }), fastrand::Rng::with_seed(seed), 0);
            for window in trace.chunks(WINDOW) {
                let hot: HashSet<u32> = heat.hot().iter().map(|(id, _)| id.parse().unwrap()).collect();
                covered += window.iter().filter(|id| hot.contains(id)).count();
                for half_second in window.chunks(WINDOW * 500 / window_ms) {
                    half_second
                        .iter()
                        .filter(|_| rng.u8(..100) == 0)
                        .for_each(|id| heat.add(id.to_string().into(), 1.0, 100.0));
                    heat.tick(500);
                }
            }
            100.0 * covered as f64 / (trace.len() - WINDOW) as f64
        };
        report(
            &format!("% covered by {TOP} keys at {} accesses/s", WINDOW * 1000 / window_ms),
            crate::spread(&[1, 2, 3, 4, 5].map(covered), 1),
        );
    }
}

/// A cache-aside reader with a 3 s TTL plays the trace at 50,000 accesses a second, and posts a 1% sample.
pub fn replay() {
    let Some(trace) = trace() else { return };
    let shop = Shop::new(Kind::Postgres, u64::from(*trace.iter().max().unwrap()) + 1);
    shop.settings("HTTP\n[stats.reader]\nhttp = true\nsample_rate = 0.01");
    shop.schedule("ttl = '3s'", &format!("hot = {{ top = {TOP} }}"));
    for is_kept in [false, true] {
        shop.redis.run("FLUSHALL");
        let (daemon, mut database, mut redis, mut rng) =
            (is_kept.then(|| shop.start()), shop.db.session(), shop.redis.connect(), fastrand::Rng::with_seed(1));
        let (started, mut misses, mut sample) = (now(), 0, String::new());
        for (step, accesses) in trace.chunks(500).enumerate() {
            sleep(started + step as f64 / 100.0 - now());
            let ids = || accesses.iter().map(|id| u64::from(*id) + 1);
            let absent: HashSet<u64> =
                ids().zip(shop.redis.products(ids())).filter(|(_, value)| value.is_none()).map(|(id, _)| id).collect();
            // Each miss stands for a query of its own. They are sent together only so that one reader keeps the pace.
            let list: String = absent.iter().map(|id| format!(",{id}")).collect();
            let mut fills = redis::pipe();
            for id in database.run(&format!("SELECT id FROM product WHERE id IN (0{list})")) {
                fills.set_ex(format!("product:{id}"), product(id.parse().unwrap(), 10).unwrap(), 3);
            }
            fills.cmd("PING").exec(&mut redis).unwrap();
            misses += absent.len();
            sample.extend(ids().filter(|_| rng.u8(..100) == 0).map(|id| format!("product:{id}\n")));
            if is_kept && step % 10 == 0 {
                shop.post_stats(&std::mem::take(&mut sample));
            }
        }
        let [queries, ids] = ["source_query_duration_seconds_count", "source_ids_total"]
            .map(|name| daemon.as_ref().map_or(0, |_| shop.metric(name) as usize));
        let figures = format!(
            "{misses} misses, {} queries, {} ids read, in {:.0}s",
            misses + queries,
            misses + ids,
            now() - started
        );
        report(if is_kept { "with keepwarm" } else { "without keepwarm" }, figures);
    }
}
