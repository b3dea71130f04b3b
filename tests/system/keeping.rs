//! Promise 1: a kept key does not expire.

use std::time::Instant;

use crate::support::*;

#[test]
fn warm_fills_then_confirms_on_every_database() {
    for kind in Kind::ALL {
        let shop = Shop::new(kind, 300);
        shop.list("schedules/ids.txt", 1..=302);
        assert_has(&shop.ok("warm"), &["302 keys, 300 filled, 2 without a row", "no daemon"]);
        assert_eq!(
            shop.redis.products([1, 300, 301]),
            [product(1, 10), product(300, 10), Some(String::new())],
            "{kind:?}"
        );
        let ttls: Vec<f64> = (1..=300).map(|id| shop.redis.ttl(&format!("product:{id}"))).collect();
        assert!(
            ttls.iter().all(|ttl| (570.0..=660.0).contains(ttl)) && ttls.iter().any(|ttl| *ttl > 630.0),
            "{ttls:?}"
        );
        assert!((30.0..=60.0).contains(&shop.redis.ttl("product:301")));

        shop.db.run("UPDATE product SET price = 11 WHERE id = 7");
        shop.redis.run("CONFIG RESETSTAT");
        assert_has(&shop.ok("warm"), &["1 replaced, 299 unchanged"]);
        assert_eq!(shop.redis.get("product:7"), product(7, 11));
        assert_eq!(shop.redis.stat("cmdstat_set"), 1, "an unchanged value is not rewritten");
    }
}

#[test]
fn fifty_readers_never_miss_keys_with_a_three_second_ttl() {
    let shop = Shop::new(Kind::MariaDb, 500);
    shop.list("schedules/ids.txt", 1..=510);
    shop.schedule("ttl = '3s'\nnull_ttl = '3s'", "");
    let (_daemon, started) = (shop.start_warm(510), Instant::now());
    let reader = |seed| {
        let (mut redis, mut rng, mut misses) = (shop.redis.connect(), fastrand::Rng::with_seed(seed), 0);
        while started.elapsed().as_secs() < 18 {
            misses += u64::from(
                !redis::cmd("EXISTS").arg(format!("product:{}", rng.u64(1..=510))).query::<bool>(&mut redis).unwrap(),
            );
            sleep(0.02);
        }
        misses
    };
    let misses: u64 = std::thread::scope(|scope| {
        (0..50)
            .map(|seed| scope.spawn(move || reader(seed)))
            .collect::<Vec<_>>()
            .into_iter()
            .map(|reader| reader.join().unwrap())
            .sum()
    });
    assert_eq!((misses, shop.redis.stat("expired_keys")), (0, 0));
}

#[test]
fn renewal_follows_the_ttl_that_redis_really_holds() {
    let shop = Shop::new(Kind::Sqlite, 10);
    shop.redis.set("product:1", product(1, 10).unwrap(), 4);
    let _daemon = shop.start_warm(10);
    shop.redis.run("PEXPIRE product:2 3000");
    shop.redis.set("product:3", product(3, 10).unwrap(), 3);
    throughout(5.0, "the keys stay", || shop.redis.holds(1..=3));
    assert!((1..=3).all(|id| shop.redis.ttl(&format!("product:{id}")) > 500.0));
}

#[test]
fn rows_that_appear_and_go_trade_places_with_the_marker() {
    let shop = Shop::new(Kind::Postgres, 30);
    shop.list("schedules/ids.txt", 1..=31);
    shop.schedule("ttl = '3s'\nnull_ttl = '3s'\nnull_marker = '*'", "");
    let _daemon = shop.start_warm(31);
    throughout(4.0, "the marker is renewed", || shop.redis.get("product:31").unwrap() == "*");
    shop.db.run("INSERT INTO product VALUES (31, 'p31', 5); DELETE FROM product WHERE id = 1");
    sleep(3.0);
    assert_ne!(shop.redis.get("product:31").as_deref(), Some("*"), "a row shows within null_ttl");
    eventually("they swap", || shop.redis.products([1, 31]) == [Some("*".into()), product(31, 5)]);
}

#[test]
fn without_a_marker_a_deleted_row_deletes_its_key() {
    let shop = Shop::new(Kind::Sqlite, 30);
    shop.schedule("null_marker = false", "");
    shop.ok("warm");
    shop.db.run("DELETE FROM product WHERE id = 1");
    assert_has(&shop.ok("warm"), &["1 without a row"]);
    assert_eq!(shop.redis.get("product:1"), None);
    assert_has(&shop.ok("ready all"), &["29 warm, 1 no such row"]);
}

#[test]
fn a_restart_neither_reads_nor_rewrites_what_is_fresh() {
    let shop = Shop::new(Kind::Postgres, 2000);
    shop.schedule(&format!("query = {:?}\nttl = '10h'", shop.db.counted_query("id, name, price", 2000)), "");
    shop.start_warm(2000).stop();
    let (read, changes) = (shop.db.ids_read(), shop.redis.stat("cmdstat_pexpireat"));
    let _daemon = shop.start_warm(2000);
    sleep(1.0);
    assert_eq!((shop.db.ids_read(), shop.redis.stat("cmdstat_pexpireat")), (read, changes));
}

#[test]
fn a_version_column_spares_whole_reads_and_a_full_read_catches_its_lies() {
    for kind in Kind::ALL {
        let shop = Shop::new(kind, 50);
        let cache = "query = 'SELECT * FROM product WHERE id IN (:ids)'\nversion = 'version'\nomit = ['version']\n";
        shop.schedule(&format!("{cache}full_read = '300d'"), "");
        shop.ok("warm");
        shop.db
            .run("UPDATE product SET price = 11 WHERE id = 1; UPDATE product SET price = 12, version = 2 WHERE id = 2");
        shop.redis.set("product:3", product(3, 99).unwrap(), 100);
        assert_has(&shop.ok("warm"), &["2 replaced"]);
        assert_eq!(shop.redis.products(1..=3), [product(1, 10), product(2, 12), product(3, 10)], "{kind:?}");

        shop.schedule(&format!("{cache}full_read = '2s'"), "refresh = '500ms'");
        let _daemon = shop.start_warm(50);
        shop.db.run("UPDATE product SET price = 13 WHERE id = 4");
        shop.await_price(4, 13);
    }
}

#[test]
fn with_tracking_a_version_spares_reading_redis_until_someone_writes() {
    let shop = Shop::new(Kind::Postgres, 200);
    shop.schedule("query = 'SELECT * FROM product WHERE id IN (:ids)'\nversion = 'version'\nomit = ['version']\nttl = '3s'\nfull_read = '300d'", "");
    let _daemon = shop.start_warm(200);
    sleep(3.0);
    let counts = || (shop.redis.stat("cmdstat_mget"), shop.json("status")["sources"][0]["queries"].as_u64().unwrap());
    let before = counts();
    sleep(4.0);
    let (reads, queries) = (counts().0 - before.0, counts().1 - before.1);
    // Now and then the report of keepwarm's own write is taken for another's, which costs one read.
    assert!(reads * 2 < queries, "{reads} reads of Redis for {queries} queries");
    assert_eq!(shop.redis.stat("expired_keys"), 0);

    // A write that leaves the expiry as it was, and too few vanished rows to hold the cache.
    shop.redis.run(&format!("SET product:1 {} KEEPTTL", product(1, 99).unwrap()));
    shop.db.run("UPDATE product SET price = 11, version = 2 WHERE id = 2; DELETE FROM product WHERE id % 7 = 0");
    eventually("each is put right", || {
        shop.redis.products([1, 2, 196]) == [product(1, 10), product(2, 11), Some(String::new())]
    });
}

#[test]
fn an_ids_query_is_followed_and_an_empty_result_changes_nothing() {
    let shop = Shop::new(Kind::MariaDb, 20);
    shop.db.run("CREATE TABLE featured (id INT); INSERT INTO featured VALUES (3), (4)");
    shop.schedule("", "ids_query = 'SELECT id FROM featured'\nevery = '1s'");
    let _daemon = shop.start_warm(2);
    shop.db.run("INSERT INTO featured VALUES (5)");
    shop.await_price(5, 10);
    shop.db.run("DELETE FROM featured");
    shop.await_status("it gave no ids");
    shop.await_warm(3);
}

#[test]
fn the_demo_measures_both_halves() {
    let (site, redis) = (Site::empty(), Redis::program());
    let result = Outcome::of(
        site.command()
            .args(["--json", "demo", "--seconds", "4", "--redis-server", &redis])
            .env("TMPDIR", site.folder.path()),
    );
    let shown: serde_json::Value = serde_json::from_str(&result.stdout).unwrap();
    assert!(shown["without"]["misses"].as_u64() > Some(100) && shown["with"]["misses"] == 0, "{result:?}");
    assert!(
        (1..shown["without"]["queries"].as_u64().unwrap()).contains(&shown["with"]["queries"].as_u64().unwrap()),
        "{shown}"
    );
    assert_eq!(site.folder.path().read_dir().unwrap().count(), 0, "it cleans up");
}
