//! How soon the daemon acts.

use crate::catalog::Catalog;
use crate::support::*;
use crate::{keys, report, spread, timed};

pub fn switch() {
    let catalog = Catalog::new(Kind::Postgres, keys() / 5);
    let (count, from) = (catalog.ids.len() as f64, (now() + 45.0).ceil());
    let opening = jiff::Timestamp::from_second(from as i64).unwrap();
    catalog.settings("rate = 20000\ntimezone = 'UTC'\nHTTP");
    let query = format!(
        "query = \"SELECT id, name, CASE WHEN :now >= '{opening}' THEN 0 ELSE price + 1 END AS price, stock, description FROM product WHERE id IN (:ids)\""
    );
    catalog.schedule(&query, &format!("from = '{opening}'\nlead = '1h'"));
    let _daemon = catalog.start();
    let estimate = catalog.json("plan")["windows"][0].clone();
    report(
        "warm-up as planned and as it took, s",
        format!("{:.1}, {:.1}", estimate["warm_up_seconds"].as_f64().unwrap(), {
            catalog.ok("ready all --wait=44s");
            now() - (from - 45.0)
        }),
    );
    report(
        "Redis's memory as planned and as used, MB",
        format!(
            "{:.1}, {:.1}",
            estimate["memory"].as_f64().unwrap() / 1e6,
            catalog.redis.stat("used_memory") as f64 / 1e6
        ),
    );
    let writes = catalog.redis.stat("cmdstat_set");
    sleep(from - now());
    let is_on_sale =
        |id: &u64| catalog.redis.products([*id])[0].as_ref().is_some_and(|value| value.contains("\"price\":0,"));
    eventually("the hottest key", || is_on_sale(&catalog.ids[0]));
    report("the hottest key is switched after, s", format!("{:.3}", now() - from));
    eventually("the switch", || (catalog.redis.stat("cmdstat_set") - writes) as f64 >= count);
    report(&format!("all {count} are switched after, s"), format!("{:.3}", now() - from));
    report("  of them from staged values", catalog.metric("writes_total{cache=\"product\",result=\"switched\""));
    assert!(catalog.ids.iter().step_by(100).all(is_on_sale));
}

/// With the default budget.
pub fn reactions() {
    let mut catalog = Catalog::new(Kind::Postgres, 10_000);
    catalog.settings("HTTP");
    catalog.write("schedules/hot.toml", "[keep.hot]\ncache = 'product'\nhot = { top = 100 }");
    let (mut daemon, ids) = (catalog.start_warm(10_000), catalog.ids.clone());
    let back = |redis: &Redis, id: u64| 1000.0 * eventually("the key is back", || redis.holds([id]));
    let after_delete = |redis: &Redis| {
        let each = |id: &u64| (sleep(0.05), redis.run(&format!("DEL product:{id}")), back(redis, *id)).2;
        spread(&ids[..40].iter().map(each).collect::<Vec<_>>(), 1)
    };
    report("a deleted key is back after, ms", after_delete(&catalog.redis));
    report(
        "a key that turns hot is kept after, ms",
        spread(
            &(30_000..30_010)
                .map(|id| (catalog.post_stats(&format!("product:{id},1000")), back(&catalog.redis, id)).1)
                .collect::<Vec<_>>(),
            0,
        ),
    );
    catalog.redis.run("FLUSHALL");
    report("after a flush, the hottest key is back after, ms", format!("{:.0}", back(&catalog.redis, ids[0])));
    catalog.await_warm(10_010);
    catalog.shop.redis.restart();
    report("after a restart of Redis, ms", format!("{:.0}", back(&catalog.redis, ids[0])));
    catalog.await_warm(10_010);

    catalog.redis.run("ACL SETUSER default -client");
    let standby = Site::empty();
    ["keepwarm.toml", "schedules/shop.toml", "schedules/ids.txt"].iter().for_each(|name| {
        standby.write(name, catalog.read(name).replace(&format!(":{}", catalog.port), &format!(":{}", standby.port)))
    });
    let _standby = standby.start();
    standby.await_status("standing by");
    daemon.kill();
    report(
        "a standby leads after kill -9, ms",
        format!("{:.0}", 1000.0 * timed(|| standby.await_status(", leader, up"))),
    );
    standby.await_warm(10_000);
    report("without tracking, a deleted key is back after, ms", after_delete(&catalog.redis));
    catalog.redis.run("FLUSHALL");
    report("without tracking, after a flush, ms", format!("{:.0}", back(&catalog.redis, ids[0])));
}
