//! Promise 3: the database gets no more than its budget. The database does the counting.

use crate::support::*;

#[test]
fn no_second_exceeds_the_rate_whoever_asks() {
    let shop = Shop::new(Kind::Postgres, 1500);
    shop.settings("rate = 800\nworkers = 3\nHTTP");
    shop.list("schedules/ids.txt", 1..=1000);
    shop.schedule(&format!("query = {:?}", shop.db.counted_query("id, name, price", 1500)), "");
    let _daemon = shop.start();
    std::thread::scope(|scope| {
        for command in ["warm", "ready all --verify", "diff"] {
            scope.spawn(|| shop.run(command));
        }
        scope.spawn(|| (1001..1200).for_each(|id| _ = shop.get(&format!("/v1/keys/product:{id}"))));
        // Queries that were paced apart then run together.
        let mut db = shop.db.session();
        sleep(1.0);
        db.run("BEGIN; LOCK TABLE product; SELECT pg_sleep(2); COMMIT");
    });
    let tallies = shop.db.tallies();
    assert!(shop.db.ids_read() >= 3000);
    assert!((600..=800 + 200).contains(&busiest_second(&tallies)), "{tallies:?}");
}

#[test]
fn one_shot_commands_share_the_budget() {
    let shop = Shop::new(Kind::Postgres, 300);
    shop.settings("rate = 400");
    shop.schedule(&format!("query = {:?}", shop.db.counted_query("id, name, price", 300)), "");
    std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(|| shop.ok("warm"))));
    assert_eq!(shop.db.ids_read(), 4 * 300);
    assert!(busiest_second(&shop.db.tallies()) <= 400 + 100);
}

#[test]
fn a_locked_table_holds_no_more_than_the_workers_and_loses_no_key() {
    let running = [
        (
            Kind::Postgres,
            "BEGIN; LOCK TABLE product",
            "COMMIT",
            "SELECT count(*) FROM pg_stat_activity WHERE usename = current_database() AND state = 'active'",
        ),
        (
            Kind::MariaDb,
            "LOCK TABLES product WRITE",
            "UNLOCK TABLES",
            "SELECT count(*) FROM information_schema.processlist WHERE user = database() AND command NOT IN ('Sleep', 'Connect')",
        ),
    ];
    for (kind, lock, unlock, count) in running {
        let shop = Shop::new(kind, 1000);
        shop.settings("workers = 2\ntimeout = '1s'\nbatch = 50");
        shop.schedule("ttl = '4s'", "");
        let (_daemon, mut locker, mut watcher) = (shop.start_warm(1000), shop.db.session(), shop.db.session());
        locker.run(lock);
        let mut most = 0;
        throughout(6.0, "every key stays", || {
            most = most.max(watcher.number(count));
            shop.redis.holds(1..=1000)
        });
        assert_eq!(most, 2, "{kind:?}");
        locker.run(unlock);
        shop.await_status("All is well");
    }
}

#[test]
fn a_new_rate_applies_on_reload() {
    let shop = Shop::new(Kind::Postgres, 5000);
    shop.settings("rate = 20");
    shop.schedule(&format!("query = {:?}", shop.db.counted_query("id, name, price", 5000)), "");
    let _daemon = shop.start();
    sleep(2.0);
    assert!(busiest_second(&shop.db.tallies()) <= 25);
    assert!(shop.redis.holds([1]) && !shop.redis.holds([4000]), "the hottest come first");
    shop.settings("rate = 10000");
    shop.await_warm(5000);
}

#[test]
fn a_budget_that_cannot_keep_up_is_named_with_the_rate_that_would() {
    let shop = Shop::new(Kind::Sqlite, 1000);
    shop.settings("rate = 100\nHTTP");
    shop.schedule("ttl = '5s'", "");
    let said = shop.exits(1, "check");
    assert_has(&said, &["1,000 keys read every 2.7s need 364/s", "Set rate = 400"]);
    let daemon = shop.start();
    shop.await_status("the budget of source shop cannot keep up");
    assert!(shop.metric("source_needed_rate") > shop.metric("source_budget"));
    eventually("the log says so", || daemon.log().contains("cannot keep up"));
    shop.settings("rate = 400\nHTTP");
    shop.ok("check");
}
