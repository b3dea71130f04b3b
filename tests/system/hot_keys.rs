//! Hot keys from each kind of access stats.

use std::io::Write;

use crate::support::*;

fn hot_shop(settings: &str, cache: &str, hot: &str) -> Shop {
    let shop = Shop::new(Kind::Sqlite, 100);
    shop.settings(settings);
    shop.schedule(cache, &format!("hot = {hot}"));
    shop
}

#[test]
fn posted_stats_keep_the_top_keys_across_a_restart() {
    let shop = hot_shop("HTTP\n[stats.app]\nhttp = true\nsample_rate = 0.01", "", "{ top = 3 }");
    let mut daemon = shop.start();
    let lines =
        "product:1,50\nproduct:2,40\nproduct:999,30\nproduct:4\nproduct:1' OR 1=1,90\nproduct:12abc,99\nuser:1,99\n";
    let answer = request(shop.port, "POST /v1/stats", &[], lines.as_bytes());
    assert_eq!(answer.body, r#"{"accepted":4,"unmatched":1,"malformed":2}"#);
    shop.await_warm(3);
    assert_eq!(shop.redis.products([1, 2, 999, 4]), [product(1, 10), product(2, 10), Some(String::new()), None]);
    assert_has(&shop.ok("hot"), &["product:1 ", "warm", "no such row", "2 malformed"]);
    shop.ok("hot --export hot.csv");
    daemon.stop();

    shop.redis.run("FLUSHALL");
    shop.start_warm(3).stop();
    shop.schedule("", "whitelist = '../hot.csv'\ncolumn = 'key'");
    assert_has(&shop.ok("warm"), &["3 keys, 2 unchanged"]);
}

#[test]
fn files_sorted_sets_and_queries_bring_samples() {
    let inputs = "[stats.plain]\nfile = 'access.csv'
        [stats.log]\nfile = 'access.log'\npattern = 'GET /p/(?<id>\\d+)'\nkey = 'product:{id}'
        [stats.scores]\nsorted_set = 'views'
        [stats.table]\nsource = 'shop'\nquery = \"SELECT 'product:' || id, 9 FROM product WHERE id = 5\"";
    let shop = hot_shop(inputs, "", "{ top = 10 }");
    shop.write("access.csv", "product:1,3\n");
    let _daemon = shop.start();
    shop.await_price(1, 10);
    std::fs::rename(shop.path("access.csv"), shop.path("access.csv.1")).unwrap();
    shop.write("access.csv", "product:2\n");
    writeln!(std::fs::File::create(shop.path("access.log")).unwrap(), "::1 - \"GET /p/3 HTTP/1.1\" 200").unwrap();
    shop.redis.run("ZINCRBY views 5 product:4");
    eventually("all five are kept", || shop.redis.holds(1..=5));
}

#[test]
fn redis_itself_shows_hot_keys_and_being_kept_keeps_none_hot() {
    for input in ["monitor", "hotkeys"] {
        let shop = hot_shop(
            &format!("[stats.redis]\n{input} = true\nevery = '300ms'"),
            "ttl = '2s'",
            "{ top = 10, half_life = '1s' }",
        );
        shop.write("schedules/more.toml", "[keep.listed]\ncache = 'product'\nids = [1]");
        let _daemon = shop.start();
        if input == "hotkeys" && !shop.redis.knows("HOTKEYS") {
            shop.await_status("HOTKEYS needs Redis 8.6");
            shop.await_price(1, 10);
            continue;
        }
        eventually("a key that is read gets kept", || (0..50).any(|_| shop.redis.holds([7])));
        assert!(!shop.ok("hot").contains("product:1 "), "keepwarm's own commands do not count");
        eventually("it cools and lapses", || shop.redis.count("product:7") == 0);
    }
}

#[test]
fn a_forbidden_monitor_is_named_and_the_rest_goes_on() {
    let shop = Shop::on(Redis::with("rename-command MONITOR \"\""), Database::new(Kind::Sqlite), 5);
    shop.settings("[stats.redis]\nmonitor = true");
    let _daemon = shop.start_warm(5);
    shop.await_status("Allow MONITOR");
}

#[test]
fn a_scan_of_missing_ids_is_capped_and_holds_nothing() {
    let shop = hot_shop("HTTP", "max_sampled_markers = 20", "{ top = 1000 }");
    let _daemon = shop.start();
    shop.post_stats(&(1000..1500).map(|id| format!("product:{id}\n")).collect::<String>());
    shop.await_warm(500);
    assert_eq!(shop.redis.count("product:*"), 20);
    shop.post_stats("product:1,9");
    shop.await_price(1, 10);
    shop.ok("status");
}

#[test]
fn whitelists_get_the_budget_first() {
    let shop = Shop::new(Kind::Sqlite, 900);
    shop.settings("rate = 200\n[stats.app]\nfile = 'access.csv'");
    shop.list("schedules/ids.txt", 1..=400);
    shop.write("access.csv", (401..=900).map(|id| format!("product:{id},100\n")).collect::<String>());
    shop.write("schedules/hot.toml", "[keep.hot]\ncache = 'product'\nhot = { top = 500 }");
    let _daemon = shop.start();
    eventually("a sampled key is filled", || shop.redis.products(401..=900).iter().any(Option::is_some));
    assert!(shop.redis.products(1..=400).iter().flatten().count() >= 350);
}

#[test]
fn copies_follow_their_key_and_changes_are_announced() {
    let shop = Shop::new(Kind::Sqlite, 3);
    shop.schedule("copies = 2\npublish = 'changed'", "");
    let mut daemon = shop.start_warm(3);
    let copies = || ["product:1#1", "product:1#2"].map(|key| shop.redis.get(key));
    eventually("the copies", || copies() == [product(1, 10), product(1, 10)]);
    let mut connection = shop.redis.connect();
    let mut channel = connection.as_pubsub();
    channel.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    channel.subscribe("changed").unwrap();
    shop.db.run("UPDATE product SET price = 11 WHERE id = 1");
    shop.redis.run("DEL product:1");
    assert_eq!(channel.get_message().unwrap().get_payload::<String>().unwrap(), "product:1");
    eventually("they follow", || copies() == [product(1, 11), product(1, 11)]);
    throughout(11.0, "they stay, on a short TTL", || (0.0..=10.0).contains(&shop.redis.ttl("product:2#2")));

    // With no read possible, an invalidation still reaches them.
    shop.ok("pause shop");
    shop.redis.run("DEL product:1");
    within(5.0, "they go", || copies() == [None, None]);
    daemon.stop();
}
