//! Promise 6: a bad file changes nothing. And good ones are reloaded.

use std::io::Write;

use crate::support::*;

#[test]
fn each_mistake_gives_file_line_cause_and_remedy_and_writes_nothing() {
    let shop = Shop::new(Kind::Postgres, 5);
    let mut fixtures: Vec<_> =
        repository("tests/fixtures/bad-schedules").read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    fixtures.sort();
    assert!(fixtures.len() > 10);
    for path in fixtures {
        // A fixture's last line is a comment with the parts of its message.
        let text = std::fs::read_to_string(&path).unwrap();
        let expected: Vec<&str> = text.lines().last().unwrap().trim_start_matches("# ").split(" | ").collect();
        shop.write("schedules/extra.toml", &text);
        for command in ["check", "warm", "run"] {
            assert_has(&shop.exits(78, command), &expected);
        }
    }
    assert_eq!(shop.redis.count("product:*"), 0);
}

#[test]
fn bad_settings_and_lists_exit_78() {
    let shop = Shop::new(Kind::Sqlite, 5);
    shop.write("schedules/ids.txt", "1\n2\n3.5103E+17\n");
    assert_has(&shop.exits(78, "warm"), &["ids.txt:3", "3.5103E+17"]);
    for (setting, expected) in [
        ("rtae = 5", "keepwarm.toml:6: unknown field `rtae`"),
        ("rate = 1.5", "keepwarm.toml:6"),
        ("[http]\nlisten = '0.0.0.0:9410'", "no token is set"),
    ] {
        shop.settings(setting);
        assert_has(&shop.exits(78, "check --offline"), &[expected]);
    }
    assert_has(&shop.exits(78, "--config nowhere.toml check"), &["nowhere.toml", "cannot be read"]);
    shop.exits(2, "wram");
}

#[test]
fn saved_files_are_applied_and_delisted_keys_get_no_more_writes() {
    let shop = Shop::new(Kind::Sqlite, 20);
    shop.list("schedules/ids.txt", 1..=10);
    shop.schedule("ttl = '3s'", "");
    let daemon = shop.start_warm(10);
    shop.list("schedules/ids.txt", 6..=15);
    shop.await_price(15, 10);
    throughout(4.0, "the rest carry on", || shop.redis.holds(6..=15));
    assert_eq!(shop.redis.count("product:*"), 10);

    // As saved by Notepad.
    shop.write("schedules/more.toml", "\u{feff}[keep.more]\r\ncache = \"product\"\r\nids = [20]\r\n");
    shop.await_price(20, 10);
    daemon.signal("HUP");
    eventually("SIGHUP reloads", || shop.json("status")["reloads"] == 3);
}

#[test]
fn a_changed_query_replaces_the_values_that_keepwarm_wrote() {
    let shop = Shop::new(Kind::Sqlite, 50);
    let _daemon = shop.start_warm(50);
    shop.schedule("query = 'SELECT id, name FROM product WHERE id IN (:ids)'", "");
    eventually("the new shape", || shop.redis.get("product:50").unwrap() == r#"{"id":50,"name":"p50"}"#);
}

#[test]
fn the_last_good_plan_stays_in_force_across_a_restart() {
    let shop = Shop::new(Kind::Sqlite, 20);
    shop.settings("HTTP");
    shop.list("schedules/ids.txt", 1..=10);
    let mut daemon = shop.start_warm(10);
    // All or nothing: the good list waits for the bad schedule.
    shop.write("schedules/bad.toml", "[keep.bad]\ncache = 'nothing'\n");
    shop.list("schedules/ids.txt", 1..=20);
    shop.await_status("bad.toml:2");
    assert_eq!(shop.metric("reload_ok"), 0.0);
    daemon.stop();

    shop.redis.run("FLUSHALL");
    let _daemon = shop.start_warm(10);
    assert_has(&shop.exits(1, "status"), &["bad.toml:2", "last good plan"]);
    assert_eq!(shop.redis.count("product:*"), 10);
    std::fs::remove_file(shop.path("schedules/bad.toml")).unwrap();
    shop.await_warm(20);
}

#[test]
fn a_list_that_is_empty_or_half_written_is_not_applied() {
    let shop = Shop::new(Kind::Sqlite, 200);
    shop.list("schedules/ids.txt", 101..=110);
    let _daemon = shop.start_warm(10);
    shop.write("schedules/ids.txt", "");
    shop.await_status("is empty");
    let mut file = std::fs::File::create(shop.path("schedules/ids.txt")).unwrap();
    file.write_all(b"120\n1").unwrap();
    shop.await_status("still open for writing");
    shop.await_warm(10);
    file.write_all(b"21\n").unwrap();
    drop(file);
    shop.await_warm(2);
    assert_eq!(shop.redis.products([1, 121]), [None, product(121, 10)]);
}

#[test]
fn servers_that_are_not_up_yet_are_waited_for() {
    let shop = Shop::new(Kind::Postgres, 10);
    let proxies = [shop.redis.port, shop.db.port].map(Proxy::to);
    proxies.iter().for_each(|proxy| proxy.set(Flow::Cut));
    shop.configure(&format!("url = 'redis://127.0.0.1:{}'", proxies[0].port), &shop.db.url_on(proxies[1].port), "");
    assert_has(&shop.exits(1, "check"), &["Redis:", "source shop: cannot connect"]);
    shop.exits(1, "warm");
    let _daemon = shop.start();
    shop.await_status("waits for source shop");
    proxies.iter().for_each(|proxy| proxy.set(Flow::FREE));
    shop.await_status("All is well: 10 of 10");
}

#[test]
fn secrets_come_from_files_and_variables_and_are_never_logged() {
    let shop = Shop::new(Kind::MariaDb, 10);
    shop.redis.run("ACL SETUSER warm on >r3dis-pw ~* &* +@all");
    shop.write("redis.url", format!("redis://warm:r3dis-pw@127.0.0.1:{}\n", shop.redis.port));
    shop.write("keepwarm.toml", "log_format = 'json'\n[redis]\nurl_file = 'redis.url'\n[source.shop]\n");
    shop.db.run("UPDATE product SET name = 'private-value'");
    let daemon =
        shop.spawn(shop.command().env("KEEPWARM_SOURCE__SHOP__URL", &shop.db.url).env("KEEPWARM_LOG", "trace"));
    eventually("the fill", || shop.redis.holds(1..=10));
    shop.redis.set("product:1", "private-value", 5);
    shop.db.run("DROP TABLE product");
    shop.redis.run("DEL product:2");
    eventually("trouble is logged", || daemon.log().contains("cannot be refreshed"));
    let log = daemon.log();
    assert!(log.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].is_string()));
    assert!(["s3cret", "r3dis-pw", "private-value"].iter().all(|secret| !log.contains(secret)), "{log}");
}

#[test]
fn a_slip_in_the_settings_leaves_the_daemon_within_reach_and_its_undoing_leaves_no_trace() {
    let shop = Shop::new(Kind::Sqlite, 5);
    let stats = "[stats.app]\nfile = 'access.csv'";
    shop.settings(stats);
    shop.write("access.csv", "product:1\n");
    let _daemon = shop.start_warm(5);
    shop.settings(&format!("rate = = 5\n{stats}"));
    assert_has(&shop.ok("pause shop"), &["keepwarm.toml:6", "is paused"]);
    assert_has(&shop.exits(1, "diff"), &["the source is paused"]);
    shop.ok("resume shop");
    shop.exits(78, "check");

    shop.settings(&format!("rate = 50\nHTTP\n{stats}"));
    shop.await_status("http has changed");
    shop.settings(stats);
    shop.await_status("All is well");
    assert_eq!(shop.json("hot")["samples"]["accepted"], 1, "the stats file is not counted again");
}

#[test]
fn mistakes_in_logins_are_named_and_no_password_is_shown() {
    let shop = Shop::new(Kind::MariaDb, 5);
    let redis = format!("url = {:?}", shop.redis.url());
    for (redis, source, expected) in [
        ("url = 'redis://:s3@cr#et@127.0.0.1:1/2'", shop.db.url.clone(), "%23 for #"),
        (&redis, shop.db.url.replace("s3cret", "123/s3cret"), "%2F for /"),
        (&format!("{redis}\npassword = 533787"), shop.db.url.clone(), "password must be text"),
        (&format!("{redis}\ndb = 2"), shop.db.url.clone(), "Put it in the url"),
    ] {
        shop.configure(redis, &source, "");
        let said = shop.exits(78, "check --offline");
        assert!(said.contains(expected) && !said.contains("s3") && !said.contains("533787"), "{said}");
    }
    shop.redis.run("CONFIG SET requirepass right");
    shop.configure(&redis, shop.db.url.rsplit_once('/').unwrap().0, "");
    assert_has(&shop.exits(1, "check"), &["it needs a password", "end the url with /DATABASE"]);
    shop.configure(&format!("{redis}\npassword = 'wrong'"), &shop.db.url.replace("mysql", "postgres"), "");
    assert_has(&shop.exits(1, "check"), &["refuses this user and password", "another kind of database"]);
    assert_has(
        &Site::empty().exits(1, "init --redis redis://127.0.0.1:1 --source jdbc:mysql://127.0.0.1:1/shop"),
        &["JDBC", "Nothing was written"],
    );
}

#[test]
fn an_edited_ids_query_that_gives_nothing_or_fails_leaves_the_keys_kept() {
    let shop = Shop::new(Kind::Postgres, 10);
    shop.settings("list_timeout = '300ms'");
    let listing = |condition| shop.schedule("", &format!("ids_query = 'SELECT id FROM product WHERE {condition}'"));
    listing("id <= 3");
    let mut daemon = shop.start_warm(3);
    listing("id < 0");
    shop.await_status("it gives no ids, and would replace a list that has some");
    shop.exits(78, "check");
    listing("(SELECT true FROM pg_sleep(1))");
    shop.await_status("statement timeout");
    daemon.stop();
    let _daemon = shop.start();
    shop.redis.run("FLUSHALL");
    eventually("the old list is kept", || shop.redis.holds(1..=3));
}

#[test]
fn a_rule_whose_ids_query_has_never_answered_is_not_ready() {
    let shop = Shop::new(Kind::Postgres, 10);
    shop.settings("list_timeout = '300ms'\nHTTP");
    shop.schedule("", "ids_query = 'SELECT id FROM product, pg_sleep(1)'");
    let _daemon = shop.start();
    shop.await_status("rule all has no list");
    assert_eq!(shop.get("/readyz").status, 503);
}

#[test]
fn a_rotated_secret_is_applied_or_reported() {
    let shop = Shop::new(Kind::Sqlite, 3);
    let other = Shop::new(Kind::Sqlite, 3);
    other.db.run("UPDATE product SET price = 11");
    shop.write("source.url", &shop.db.url);
    shop.write("token", "first");
    let http = format!("[http]\nlisten = '127.0.0.1:{}'\ntoken_file = 'token'", shop.port);
    shop.write(
        "keepwarm.toml",
        format!("[redis]\nurl = '{}'\n[source.shop]\nurl_file = 'source.url'\n{http}", shop.redis.url()),
    );
    let daemon = shop.start_warm(3);
    shop.write("source.url", &other.db.url);
    shop.write("token", "second");
    // The signal comes while the files cannot be applied.
    shop.write("schedules/bad.toml", "[keep");
    daemon.signal("HUP");
    shop.await_status("the files were not applied");
    std::fs::remove_file(shop.path("schedules/bad.toml")).unwrap();
    shop.await_status("a secret of [http] has changed");
    shop.ok("warm");
    shop.await_price(1, 11);
}

#[test]
fn a_stats_query_is_checked_like_any_other() {
    let shop = Shop::new(Kind::Sqlite, 3);
    let counting = |sql: &str| shop.settings(&format!("[stats.views]\nsource = 'shop'\nquery = '{sql}'"));
    counting("SELECT name FROM product WHERE :now > 0");
    assert_has(&shop.exits(78, "check --offline"), &["keepwarm.toml:", "the source has no timezone"]);
    counting("SELECT page FROM views");
    assert_has(&shop.exits(1, "check"), &["the query of stats views", "no such table"]);
}
