//! Promise 5: no harm to what the application wrote.

use std::process::Stdio;

use crate::support::*;

const JDK: &[u8] = b"\xac\xed\0\x05sr\0\x10com.shop.Product";

#[test]
fn ttls_are_never_shortened_or_added() {
    let shop = Shop::new(Kind::Sqlite, 4);
    shop.schedule("ttl = '3s'", "");
    for (id, price) in [(1, 10), (2, 9), (3, 10), (4, 9)] {
        shop.redis.set(&format!("product:{id}"), product(id, price).unwrap(), 9000);
    }
    shop.redis.run("PERSIST product:3");
    shop.redis.run("PERSIST product:4");
    let _daemon = shop.start_warm(4);
    shop.db.run("UPDATE product SET price = 11");
    (1..=4).for_each(|id| shop.await_price(id, 11));
    let ttls = [1, 2, 3, 4].map(|id| shop.redis.ttl(&format!("product:{id}")));
    assert!(ttls[0] > 8900.0 && ttls[1] > 8900.0 && ttls[2..] == [-0.001; 2], "{ttls:?}");
}

#[test]
fn a_foreign_value_is_reported_and_left() {
    let shop = Shop::new(Kind::Sqlite, 30);
    shop.ok("warm");
    let richer = r#"{"id":2,"name":"p2","price":10.00,"stock":4}"#;
    shop.redis.set("product:1", JDK, 100);
    shop.redis.set("product:2", richer, 100);
    shop.redis.run("DEL product:3");
    shop.redis.run("HSET product:3 a b");
    let spelt_otherwise = r#"{ "price": 10.0, "name": "p4", "id": 4 }"#;
    shop.redis.set("product:4", spelt_otherwise, 100);
    assert_has(&shop.exits(1, "warm"), &["3 foreign", "JDK-serialized", "\"stock\"", "a Redis hash"]);
    assert_eq!(shop.redis.ask::<Vec<u8>>("GET product:1"), JDK);
    assert_eq!(shop.redis.products([2, 4]), [Some(richer.into()), Some(spelt_otherwise.into())]);
    assert!(shop.redis.ttl("product:1") <= 100.0 && shop.redis.ttl("product:4") > 500.0);
}

#[test]
fn keys_full_of_jdk_values_hold_the_cache_until_accepted() {
    let shop = Shop::new(Kind::MariaDb, 3000);
    shop.settings("HTTP");
    // The hottest keys are absent, so the first batches show nothing wrong by themselves.
    (2900..=3000).for_each(|id| shop.redis.set(&format!("product:{id}"), JDK, 600));
    assert_has(&shop.exits(1, "warm"), &["is held", "JDK-serialized", "keepwarm accept product"]);
    let daemon = shop.start();
    shop.await_status("cache product is held");
    eventually("the log says so", || daemon.log().contains("is held"));
    assert_eq!((shop.metric("cache_held"), shop.get("/readyz").status, shop.redis.count("product:*")), (1.0, 503, 101));
    shop.ok("accept product");
    eventually("the absent keys are filled", || shop.redis.count("product:*") == 3000);
    assert_eq!(shop.redis.ask::<Vec<u8>>("GET product:3000"), JDK);
}

#[test]
fn an_empty_table_gets_no_markers_until_its_rows_arrive() {
    let shop = Shop::new(Kind::Postgres, 0);
    shop.list("schedules/ids.txt", 1..=100);
    assert_has(&shop.exits(1, "warm"), &["never found a row"]);
    let _daemon = shop.start();
    shop.await_status("never found a row");
    assert_eq!(shop.redis.count("product:*"), 0);
    shop.db.run("INSERT INTO product SELECT n, 'p' || n, 10 FROM generate_series(1, 100) n");
    shop.await_warm(100);
}

#[test]
fn a_table_being_reloaded_does_not_turn_its_keys_into_markers() {
    let shop = Shop::new(Kind::Postgres, 200);
    shop.schedule("ttl = '3s'", "");
    let _daemon = shop.start_warm(200);
    let all: Vec<_> = (1..=200).map(|id| product(id, 10)).collect();
    shop.db.run("TRUNCATE product");
    throughout(5.0, "the values stay", || shop.redis.products(1..=200) == all);
    assert_has(&shop.status(), &["have vanished"]);
    shop.db.run("INSERT INTO product SELECT n, 'p' || n, 11 FROM generate_series(1, 200) n");
    shop.await_price(200, 11);

    shop.db.run("DELETE FROM product WHERE id > 5");
    shop.await_status("have vanished");
    shop.ok("accept product");
    eventually("markers follow", || shop.redis.products(6..=200).iter().all(|value| value.as_deref() == Some("")));
}

#[test]
fn a_few_keys_that_come_during_a_large_fill_are_not_taken_for_absent() {
    const ROWS: u64 = 20_000;
    let shop = Shop::new(Kind::Sqlite, ROWS);
    shop.settings("rate = 10000");
    let warm = shop.command().arg("warm").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    eventually("the fill begins", || shop.redis.get("product:1").is_some());
    let (same, stale, persistent, foreign, gone) = (15_001, 16_002, 17_003, 18_004, 19_005);
    let key = |id| format!("product:{id}");
    for (id, price) in [(same, 10), (stale, 9), (persistent, 10), (gone, 10)] {
        shop.redis.set(&key(id), product(id, price).unwrap(), 9000);
    }
    shop.redis.run(&format!("PERSIST {}", key(persistent)));
    shop.redis.set(&key(foreign), JDK, 100);
    shop.db.run(&format!("DELETE FROM product WHERE id = {gone}"));
    let counts = ["19,995 filled", "1 replaced", "2 unchanged", "1 without a row", "1 foreign"];
    assert_has(&String::from_utf8(warm.wait_with_output().unwrap().stdout).unwrap(), &counts);
    assert_eq!(shop.redis.products([same, stale, gone]), [product(same, 10), product(stale, 10), Some(String::new())]);
    assert_eq!(shop.redis.ask::<Vec<u8>>(&format!("GET {}", key(foreign))), JDK);
    let ttls = [same, stale, persistent, foreign].map(|id| shop.redis.ttl(&key(id)));
    assert!(ttls[0] > 8900.0 && ttls[1] > 8900.0 && ttls[2] < 0.0 && ttls[3] <= 100.0, "{ttls:?}");
}
