//! Promise 2: an invalidation is not undone.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::*;

/// Its rows are as of the start of the query.
pub fn slow_query(seconds: f64) -> String {
    format!(
        "query = 'SELECT id, name, price FROM product WHERE id IN (:ids) AND (SELECT true FROM pg_sleep({seconds}))'\n"
    )
}

pub fn await_sleeping_query(shop: &Shop) {
    let mut db = shop.db.session();
    eventually("the query runs", || {
        db.number("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'PgSleep'")
            > 0
    });
}

/// Runs `warm` beside a writer that commits and deletes, and counts the keys that are stale afterwards.
fn stale_after_a_race(is_warm: bool, rewrites: bool) -> usize {
    const KEYS: u64 = 1000;
    let shop = Shop::new(Kind::Postgres, KEYS);
    shop.schedule(&slow_query(0.05), "");
    if is_warm {
        shop.ok("warm");
        // So that every key has a write coming for the fence to stop.
        shop.db.run("UPDATE product SET price = 11");
    }
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let (mut db, mut rng) = (shop.db.session(), fastrand::Rng::with_seed(2));
            while !is_done.load(Relaxed) {
                let id = rng.u64(1..=KEYS);
                let price =
                    db.number(&format!("UPDATE product SET price = price + 1 WHERE id = {id} RETURNING price::int"));
                if rewrites {
                    shop.redis.set(&format!("product:{id}"), product(id, price).unwrap(), 600)
                } else {
                    shop.redis.run(&format!("DEL product:{id}"))
                }
                sleep(0.001);
            }
        });
        let warmed = shop.run("warm");
        is_done.store(true, Relaxed);
        assert_eq!(warmed.code, Some(0), "{warmed:?}");
    });
    let prices = shop.db.session().run("SELECT price::int FROM product ORDER BY id");
    assert!(prices.iter().filter(|price| price.parse::<u64>().unwrap() > 11).count() > 10, "the writer raced the warm");
    let held = shop.redis.products(1..=KEYS);
    assert!(held.iter().flatten().count() > 100);
    (1..)
        .zip(held)
        .zip(prices)
        .filter(|((id, held), price)| held.is_some() && *held != product(*id, price.parse().unwrap()))
        .count()
}

#[test]
fn no_key_is_left_stale_from_a_cold_start() {
    assert_eq!(stale_after_a_race(false, false), 0);
}

#[test]
fn no_key_is_left_stale_from_a_warm_start() {
    assert_eq!(stale_after_a_race(true, false), 0);
    assert_eq!(stale_after_a_race(true, true), 0);
}

#[test]
fn a_fill_that_is_never_confirmed_lives_ten_seconds_at_most() {
    let shop = Shop::new(Kind::Postgres, 5);
    shop.schedule(&slow_query(1.5), "");
    let mut daemon = shop.start();
    eventually("the fill", || shop.redis.holds(1..=5));
    daemon.kill();
    // Neither a restart nor an outage may give it a longer life.
    shop.db.run("REVOKE SELECT ON product FROM PUBLIC; ALTER TABLE product RENAME TO hidden");
    let _daemon = shop.start();
    assert!(shop.redis.ttl("product:1") <= 10.0);
    within(11.0, "it lapses", || shop.redis.count("product:*") == 0);
}

#[test]
fn a_key_deleted_and_refilled_with_the_same_bytes_is_not_overwritten() {
    let shop = Shop::new(Kind::Postgres, 1);
    shop.schedule(&slow_query(0.7), "");
    shop.redis.set("product:1", product(1, 9).unwrap(), 500);
    std::thread::scope(|scope| {
        let warm = scope.spawn(|| shop.ok("warm"));
        await_sleeping_query(&shop);
        shop.db.run("UPDATE product SET price = 9");
        shop.redis.run("DEL product:1");
        shop.redis.set("product:1", product(1, 9).unwrap(), 400);
        while !warm.is_finished() {
            assert_eq!(shop.redis.get("product:1"), product(1, 9));
            sleep(0.005);
        }
    });
}

#[test]
fn readers_with_sliding_ttls_do_not_keep_an_old_value_in_place() {
    let shop = Shop::new(Kind::Postgres, 1);
    shop.schedule(&slow_query(0.1), "");
    shop.redis.set("product:1", product(1, 9).unwrap(), 500);
    std::thread::scope(|scope| {
        let warm = scope.spawn(|| shop.ok("warm"));
        while !warm.is_finished() {
            shop.redis.run("GETEX product:1 EX 500");
            sleep(0.005);
        }
    });
    assert_eq!(shop.redis.get("product:1"), product(1, 10));
}

#[test]
fn the_settling_read_covers_a_delete_that_came_before_its_commit() {
    let shop = Shop::new(Kind::Postgres, 5);
    let _daemon = shop.start_warm(5);
    let mut application = shop.db.session();
    application.run("BEGIN; UPDATE product SET price = 12 WHERE id IN (1, 2)");
    shop.redis.run("DEL product:1");
    shop.redis.set("product:2", product(2, 12).unwrap(), 700);
    shop.await_price(1, 10);
    sleep(0.3);
    application.run("COMMIT");
    shop.await_price(1, 12);
    shop.await_price(2, 12);
}

#[test]
fn a_changes_query_finds_rows_changed_with_no_invalidation_even_if_they_commit_late() {
    for (kind, column, clock) in
        [(Kind::Postgres, "timestamptz", "now()"), (Kind::MariaDb, "DATETIME(3)", "UTC_TIMESTAMP(3) + INTERVAL 8 HOUR")]
    {
        let shop = Shop::new(kind, 5);
        shop.db.run(&format!("ALTER TABLE product ADD updated_at {column}"));
        shop.settings("timezone = 'Asia/Shanghai'");
        shop.schedule("ttl = '10h'\nchanges = 'SELECT id, updated_at FROM product WHERE updated_at >= :since'", "");
        let (_daemon, mut slow) = (shop.start_warm(5), shop.db.session());
        slow.run(&format!("BEGIN; UPDATE product SET price = 12, updated_at = {clock} WHERE id = 1"));
        shop.db.run(&format!("UPDATE product SET price = 13, updated_at = {clock} WHERE id = 2"));
        shop.await_price(2, 13);
        sleep(1.5);
        slow.run("COMMIT");
        shop.await_price(1, 12);
    }
}
