//! Rebuilding on a miss, and who may ask.

use crate::invalidation::{await_sleeping_query, slow_query};
use crate::support::*;

fn get_at_once(shop: &Shop, ids: impl Iterator<Item = u64>) -> Vec<Response> {
    std::thread::scope(|scope| {
        let readers: Vec<_> = ids.map(|id| scope.spawn(move || shop.get(&format!("/v1/keys/product:{id}")))).collect();
        readers.into_iter().map(|reader| reader.join().unwrap()).collect()
    })
}

fn counted_shop(settings: &str, cache: &str) -> Shop {
    let shop = Shop::new(Kind::Postgres, 200);
    shop.settings(&format!("{settings}\nHTTP"));
    let query = shop.db.counted_query("id, name, price", 1000) + " AND (SELECT true FROM pg_sleep(0.1))";
    shop.schedule(&format!("query = {query:?}\nttl = '10h'\n{cache}"), "ids = [1]");
    shop
}

#[test]
fn fifty_readers_share_one_fill_and_different_keys_share_batches() {
    let shop = counted_shop("", "");
    let _daemon = shop.start_warm(1);
    let before = shop.db.tallies().len();
    assert!(
        get_at_once(&shop, [7; 50].into_iter())
            .iter()
            .all(|answer| (answer.status, Some(&answer.body)) == (200, product(7, 10).as_ref()))
    );
    assert_eq!(shop.db.tallies()[before..].iter().map(|(_, ids)| *ids).collect::<Vec<_>>(), [1, 1]);
    assert!(shop.redis.ttl("product:7") > 500.0);

    assert!(get_at_once(&shop, 101..=200).iter().all(|answer| answer.status == 200));
    assert!(shop.db.tallies().len() - before < 60);
    assert_eq!(
        ["product:999", "user:1", "product:1x"].map(|key| shop.get(&format!("/v1/keys/{key}")).status),
        [404, 400, 400]
    );
    assert_eq!(shop.redis.get("product:999").unwrap(), "");
}

#[test]
fn over_budget_is_503() {
    let shop = counted_shop("rate = 20", "");
    let _daemon = shop.start_warm(1);
    let statuses: Vec<u16> = get_at_once(&shop, 101..=200).iter().map(|answer| answer.status).collect();
    let count = |status| statuses.iter().filter(|&&other| other == status).count();
    assert!(count(200) >= 5 && count(503) >= 50 && count(200) + count(503) == 100, "{statuses:?}");
    assert_eq!(shop.get("/v1/keys/product:1").status, 200, "a hit costs no budget");
}

#[test]
fn a_memory_copy_is_served_only_while_redis_is_down() {
    let mut shop = Shop::new(Kind::Sqlite, 5);
    shop.settings("HTTP");
    let _daemon = shop.start_warm(5);
    shop.get("/v1/keys/product:1");
    shop.redis.set("product:1", product(1, 11).unwrap(), 900);
    assert_eq!(Some(shop.get("/v1/keys/product:1").body), product(1, 11));
    shop.redis.process.kill();
    let remembered = shop.get("/v1/keys/product:1");
    assert!(Some(remembered.body) == product(1, 11) && remembered.head.contains("keepwarm-source: memory"));
    assert_eq!(shop.get("/v1/keys/product:2").status, 503);
}

#[test]
fn a_bloom_filter_turns_a_scan_away_without_reads_or_markers() {
    let shop = counted_shop("", "bloom = { query = 'SELECT id FROM product', every = '1h' }");
    shop.write("schedules/more.toml", "[keep.more]\ncache = 'product'\nids = [600]");
    let _daemon = shop.start_warm(2);
    assert_eq!(shop.redis.get("product:600").unwrap(), "", "it does not apply to listed ids");
    let before = shop.db.ids_read();
    assert!((300..500).all(|id| shop.get(&format!("/v1/keys/product:{id}")).status == 404));
    assert!(shop.db.ids_read() - before <= 4 && shop.redis.count("product:*") <= 4);
    assert_eq!(shop.get("/v1/keys/product:9").status, 200);

    shop.db.run("INSERT INTO product VALUES (700, 'p700', 10)");
    assert_eq!(shop.get("/v1/keys/product:700").status, 404);
    shop.ok("refresh product:700");
    shop.redis.run("DEL product:700");
    assert_eq!(shop.get("/v1/keys/product:700").status, 200, "a row that was read has entered it");
}

#[test]
fn fills_join_the_applications_mutex() {
    let shop = Shop::new(Kind::Postgres, 3);
    shop.schedule(&(slow_query(1.5) + "lock = 'lock:{key}'"), "");
    shop.redis.set("lock:product:1", "application", 100);
    let _daemon = shop.start();
    await_sleeping_query(&shop);
    let token = shop.redis.get("lock:product:2").unwrap();
    // The application takes this one over, as if its lease had run out.
    shop.redis.set("lock:product:3", "application", 100);
    throughout(2.0, "the lease is renewed during a slow load", || {
        shop.redis.get("lock:product:2").is_some_and(|held| held == token) || shop.redis.ttl("product:2") > 10.0
    });
    eventually("it is released", || shop.redis.holds([2]) && shop.redis.get("lock:product:2").is_none());
    assert_eq!(
        ["product:1", "lock:product:1", "lock:product:3"].map(|key| shop.redis.get(key)),
        [None, Some("application".into()), Some("application".into())]
    );
    shop.redis.run("DEL lock:product:1");
    shop.await_price(1, 10);
}

#[test]
fn other_web_pages_and_strangers_are_refused() {
    let shop = Shop::new(Kind::Sqlite, 5);
    shop.settings("HTTP");
    let mut daemon = shop.start_warm(5);
    let status = |line, headers: &[&str]| request(shop.port, line, headers, b"").status;
    for header in [
        "Host: shop.example",
        "Host: 127.0.0.1.example",
        "Origin: http://shop.example",
        "Origin: null",
        "Sec-Fetch-Site: cross-site",
    ] {
        assert_eq!(
            [status("GET /v1/keys/product:1", &[header]), status("POST /v1/stats", &[header])],
            [403; 2],
            "{header}"
        );
    }
    assert_eq!(status("GET /", &["Host: localhost:1", "Origin: http://localhost:1"]), 200);
    let too_large = request(shop.port, "POST /v1/stats", &[], &vec![b'\n'; (8 << 20) + 1]);
    assert!(too_large.status == 413 && too_large.body.contains("8 MiB"));
    daemon.stop();

    shop.write("token", "t0ken\n");
    shop.settings("HTTP\ntoken_file = 'token'");
    let _daemon = shop.start_warm(5);
    let logins = [
        "Accept: */*",
        "Authorization: Bearer t0ke",
        "Authorization: Bearer t0ken",
        "Authorization: Basic eDp0MGtlbg==",
    ];
    assert_eq!(logins.map(|header| status("GET /metrics", &[header])), [401, 401, 200, 200]);
    assert_eq!(
        [status("GET /healthz", &[]), status("GET /readyz", &[]), status("GET /v1/status", &[])],
        [200, 200, 401]
    );
}
