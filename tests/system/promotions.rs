//! A sale night in compressed time.

use jiff::Timestamp;

use crate::support::*;

/// Unix seconds as a clock in Shanghai shows them.
fn shanghai(at: f64) -> String {
    Timestamp::from_second(at as i64).unwrap().in_tz("Asia/Shanghai").unwrap().strftime("%F %T").to_string()
}

/// Products cost 5 from `from` until `until`, by DATETIME columns that hold Shanghai time. The last is published then.
fn sale(kind: Kind, rows: u64, seconds_ahead: f64, length: f64, keep: &str) -> (Shop, f64, f64) {
    let shop = Shop::new(kind, rows);
    let (from, column) =
        ((now() + seconds_ahead).ceil(), if kind == Kind::Postgres { "TIMESTAMP" } else { "DATETIME" });
    let (opens, closes) = (shanghai(from), shanghai(from + length));
    shop.db.run(&format!(
        "CREATE TABLE sale (starts {column}, ends {column}); INSERT INTO sale VALUES ('{opens}', '{closes}')"
    ));
    shop.settings("timezone = 'Asia/Shanghai'\nrate = 4000");
    let query = format!(
        "SELECT id, name, CASE WHEN starts <= :now AND :now < ends THEN price - 5 ELSE price END AS price FROM product, sale WHERE id IN (:ids) AND (id < {rows} OR starts <= :now)"
    );
    let window = format!("timezone = 'Asia/Shanghai'\nfrom = '{opens}'\nuntil = '{closes}'\nlead = '1h'\n{keep}");
    shop.schedule(&format!("query = {query:?}\nttl = '6s'"), &window);
    (shop, from, from + length)
}

fn prices(rows: u64, price: u64) -> Vec<Option<String>> {
    (1..=rows).map(|id| product(id, price)).collect()
}

#[test]
fn the_evening_survives_a_kill_just_before_the_opening() {
    const ROWS: u64 = 2000;
    let (shop, from, until) = sale(Kind::MariaDb, ROWS, 14.0, 12.0, "whitelist = 'UNSET'");
    let mut daemon = shop.start();
    assert_has(&shop.exits(1, "ready all"), &["has no list yet"]);
    assert_has(&shop.ok("feed all schedules/ids.txt"), &["2,000 added", "running daemon has it"]);
    assert_has(&shop.ok("ready all --wait=20s"), &["READY", "1,999 warm, 1 no such row"]);
    assert_has(
        &shop.ok(&format!("diff --at {}", shanghai(from).replace(' ', "T"))),
        &["price: other value", "keepwarm  5.00"],
    );

    // The application changes one product after it was staged.
    shop.db.run("UPDATE product SET price = 20 WHERE id = 7");
    shop.redis.run("DEL product:7");
    sleep(from - 2.2 - now());
    // No read can succeed at the opening, so only staged values can show.
    let mut locker = shop.db.session();
    locker.run("LOCK TABLES product WRITE");
    sleep(0.7);
    daemon.kill();
    let _daemon = shop.start();
    loop {
        let held = shop.redis.products([1, 1000, ROWS]);
        if now() >= from {
            break;
        }
        assert_eq!(held, [product(1, 10), product(1000, 10), Some(String::new())], "never early");
    }
    let mut opening = prices(ROWS, 5);
    // A key that was being renewed at that instant takes the ordinary pass.
    eventually("the switch", || {
        shop.redis.products(1..=ROWS).iter().zip(&opening).filter(|(held, sale)| held == sale).count() > 1900
    });
    assert_ne!(shop.redis.get("product:7"), product(7, 5), "a staged value does not undo an invalidation");
    locker.run("UNLOCK TABLES");
    opening[6] = product(7, 15);
    eventually("the rest", || shop.redis.products(1..=ROWS) == opening);
    throughout(until - 0.3 - now(), "sale prices", || shop.redis.products(1..=ROWS) == opening || now() >= until);

    sleep(until + 0.5 - now());
    eventually("the sale ends", || {
        shop.redis.products(8..=ROWS).iter().zip(&opening[7..]).all(|(held, sale)| held != sale)
    });
    assert_eq!(shop.redis.stat("expired_keys") / 500, 0, "prices ended by a switch, and not by expiring");
    let mut counts = std::collections::BTreeSet::new();
    eventually("the keys lapse", || counts.insert(shop.redis.count("product:*") / 400) && counts.contains(&0));
    assert!(counts.len() >= 4, "they lapse spread out: {counts:?}");
    eventually("none stays", || shop.redis.count("product:*") == 0);
    let report = shop.json("report all");
    assert!(
        report["lapses"] == 0
            && report["changed"].as_u64() >= Some(2 * ROWS - 10)
            && report["peak_rate"].as_f64() > Some(0.0),
        "{report}"
    );
}

#[test]
fn a_pass_that_began_before_the_edge_cannot_put_the_old_price_back() {
    let (shop, from, _) = sale(Kind::Postgres, 50, 8.0, 600.0, "refresh = '500ms'");
    let schedule =
        shop.read("schedules/shop.toml").replace("WHERE id IN", "WHERE (SELECT true FROM pg_sleep(0.4)) AND id IN");
    shop.write("schedules/shop.toml", schedule);
    let _daemon = shop.start();
    shop.ok("ready all --wait=20s");
    sleep(from - now());
    let mut has_switched = [false; 50];
    throughout(3.0, "no old price returns", || {
        shop.redis.products(1..=50).iter().zip(prices(50, 5)).zip(&mut has_switched).all(
            |((held, sale), has_switched)| {
                *has_switched |= *held == sale;
                *held == sale || !*has_switched
            },
        )
    });
    assert_eq!(has_switched, [true; 50]);
}

#[test]
fn refresh_at_rereads_and_markers_do_not_hide_rows_published_at_the_opening() {
    let shop = Shop::new(Kind::Postgres, 30);
    let from = (now() + 5.0).ceil();
    shop.list("schedules/ids.txt", 1..=31);
    shop.schedule(
        "",
        &format!("timezone = 'Asia/Shanghai'\nfrom = '{0}'\nlead = '1h'\nrefresh_at = ['{0}']", shanghai(from)),
    );
    let _daemon = shop.start_warm(31);
    sleep(from - 0.7 - now());
    shop.db.run("UPDATE product SET price = 5; INSERT INTO product VALUES (31, 'p31', 5)");
    sleep(from + 0.01 - now());
    assert_ne!(shop.redis.get("product:31").as_deref(), Some(""));
    eventually("the new prices", || shop.redis.products(1..=31) == prices(31, 5));
}

#[test]
fn a_cron_window_opens_and_closes() {
    let shop = Shop::new(Kind::Sqlite, 5);
    let second = (now() as u64 + 7) % 60;
    shop.schedule(
        "ttl = '2s'",
        &format!("timezone = 'Europe/Berlin'\ncron = '{second} * * * * *'\nduration = '4s'\nlead = '1s'"),
    );
    let _daemon = shop.start();
    assert_has(&shop.ok("explain product:1 --help"), &["key"]);
    assert_has(&shop.exits(1, "explain product:1"), &["no rule that lists it is active"]);
    eventually("it opens", || shop.redis.holds(1..=5));
    assert!((now() as u64 + 61 - second) % 60 <= 4);
    eventually("it closes", || shop.redis.count("product:*") == 0);
}

#[test]
fn held_keys_outlast_the_window_spread_out() {
    let shop = Shop::new(Kind::Sqlite, 2000);
    shop.schedule("", &format!("timezone = 'Asia/Shanghai'\nuntil = '{}'\nhold = true", shanghai(now() + 86_400.0)));
    assert_has(&shop.ok("plan"), &["Without hold, keys would start to lapse"]);
    shop.ok("warm");
    let ttls: Vec<f64> = (1..=2000).map(|id| shop.redis.ttl(&format!("product:{id}")) - 86_400.0).collect();
    assert!(
        ttls.iter().all(|past| (0.0..700.0).contains(past))
            && ttls.iter().any(|past| *past < 200.0)
            && ttls.iter().any(|past| *past > 600.0)
    );
}

#[test]
fn feeds_are_versioned_and_guarded() {
    let shop = Shop::new(Kind::Sqlite, 20);
    assert_has(&shop.exits(1, "feed all schedules/ids.txt"), &["has a list of its own"]);
    shop.schedule("", "whitelist = 'UNSET'\ncolumn = 'sku'");
    shop.write("first.csv", "name,sku\na,1\nb,2\nc,3\nd,4\n");
    assert_has(&shop.ok("feed all first.csv"), &["4 added", "Version 1 is stored. No daemon is running"]);
    let mut daemon = shop.start_warm(4);
    shop.list("second.txt", [4, 5]);
    assert_has(&shop.ok("feed all second.txt --dry-run"), &["1 added, 3 removed", "nothing was stored"]);
    assert_has(&shop.exits(1, "feed all second.txt"), &["--force"]);
    let from_stdin = Outcome::of(
        shop.command().args(["feed", "all", "-", "--add"]).stdin(std::fs::File::open(shop.path("second.txt")).unwrap()),
    );
    assert_has(&from_stdin.stdout, &["5 ids, 1 added, 0 removed", "running daemon"]);
    shop.ok("feed all second.txt --force");
    shop.write("bad.txt", "6\n7x\n");
    assert_has(&shop.exits(78, "feed all bad.txt"), &["bad.txt:2"]);

    daemon.kill();
    let _daemon = shop.start_warm(2);
    assert_has(&shop.ok("feed all --undo"), &["3 added", "Version 2"]);
    shop.await_warm(5);
    assert_has(
        &shop.ok("explain product:3"),
        &["is kept", "feed version 2", "line 4", "expires", "confirmed", "next refresh"],
    );
    assert_has(&shop.exits(1, "explain product:19"), &["no rule of cache product lists it"]);
    assert_has(&shop.exits(1, "explain user:1"), &["matches no cache's key"]);
}

#[test]
fn ready_says_no_and_lists_the_exceptions_for_excel() {
    let shop = Shop::new(Kind::Sqlite, 10);
    shop.schedule(
        "key = 'product:{name}'\nquery = 'SELECT name, price FROM product WHERE name IN (:ids)'",
        "ids = ['p1', 'p2', '=1+1']",
    );
    assert_has(&shop.exits(1, "ready all"), &["3 keys absent"]);
    shop.ok("warm");
    assert_has(&shop.exits(1, "ready all --csv out.csv"), &["33.3% of the ids have no row", "wrong column"]);
    assert!(shop.read("out.csv").starts_with("\u{feff}id,key,state,line,detail\r\n'=1+1,product:=1+1,no such row,"));

    shop.schedule("", &format!("ids = {:?}", Vec::from_iter(1..=1500)));
    shop.exits(1, "ready all --wait=1s --csv out.csv");
    assert_eq!(shop.read("out.csv").lines().count(), 1 + 1500);

    shop.schedule("", "");
    shop.ok("warm");
    shop.db.run("UPDATE product SET price = 11 WHERE id = 4");
    assert_has(&shop.ok("ready all"), &["10 warm", "earliest expiry"]);
    assert_has(&shop.exits(1, "ready all --verify"), &["product:4", "differs", "price other value"]);
    assert_eq!(shop.redis.get("product:4"), product(4, 10));
}

#[test]
fn a_pause_stops_reads_keeps_the_keys_and_outlasts_a_restart() {
    for name in ["all", "shop"] {
        let shop = Shop::new(Kind::Sqlite, 10);
        shop.schedule("ttl = '4s'", "");
        let mut daemon = shop.start_warm(10);
        shop.ok(&format!("pause {name}"));
        shop.db.run("UPDATE product SET price = 11");
        daemon.stop();
        let _daemon = shop.start();
        throughout(5.0, "the old values are extended", || shop.redis.products(1..=10) == prices(10, 10));
        assert_has(&shop.status(), &["is paused", &format!("keepwarm resume {name}")]);
        shop.ok(&format!("resume {name}"));
        shop.await_price(10, 11);
    }
}

#[test]
fn refresh_goes_through_a_socket_that_only_the_service_can_open() {
    use std::os::unix::fs::PermissionsExt;
    let shop = Shop::new(Kind::Sqlite, 10);
    let _daemon = shop.start_warm(10);
    shop.db.run("UPDATE product SET price = 11");
    assert_has(&shop.ok("refresh product:1 product:2"), &["2 replaced", "through the daemon"]);
    assert_eq!(shop.redis.products(1..=2), prices(2, 11));
    assert_eq!(shop.path("state/control.sock").metadata().unwrap().permissions().mode() & 0o777, 0o660);
    assert_has(&shop.exits(1, "run"), &["already running"]);
}

#[test]
fn plan_estimates_memory_and_check_does_the_arithmetic() {
    let shop = Shop::new(Kind::Postgres, 20_000);
    shop.db.run("UPDATE product SET name = repeat('x', id::int % 100)");
    let window = |lead| {
        format!("timezone = 'Asia/Shanghai'\nfrom = '2099-11-11 00:00'\nuntil = '2099-11-12 00:00'\nlead = '{lead}'")
    };
    shop.schedule("", &window("10s"));
    assert_has(&shop.exits(1, "check"), &["20,000 keys × 2 reads = 40,000 reads", "lead is 10s", "Set rate = 44"]);
    shop.schedule("", &window("30m"));
    assert_has(
        &shop.ok("plan"),
        &["2099-11-11 00:00 Asia/Shanghai = Tue 2099-11-10 16:00 UTC", "warm-up  20s", "largest"],
    );
    let (estimate, before) =
        (shop.json("plan")["windows"][0]["memory"].as_f64().unwrap(), shop.redis.stat("used_memory"));
    shop.settings("rate = 100000");
    shop.ok("warm all");
    eventually("the estimate is within 20%", || {
        (0.8..1.2).contains(&(estimate / (shop.redis.stat("used_memory") - before) as f64))
    });
}

#[test]
fn a_sale_price_corrected_during_the_lead_is_the_one_that_opens() {
    let (shop, from, _) = sale(Kind::Postgres, 30, 14.0, 600.0, "");
    shop.db.run("ALTER TABLE product ADD discount INT DEFAULT 5");
    shop.write("schedules/shop.toml", shop.read("schedules/shop.toml").replace("price - 5", "price - discount"));
    let (_daemon, mut locker) = (shop.start(), shop.db.session());
    shop.ok("ready all --wait=20s");
    // One is found by its periodic read, and the other is asked for at the last moment.
    shop.db.run("UPDATE product SET discount = 1 WHERE id = 1");
    sleep(from - 2.0 - now());
    shop.db.run("UPDATE product SET discount = 2 WHERE id = 2");
    shop.ok("refresh product:2");
    shop.ok("ready all --wait=20s");
    locker.run("BEGIN; LOCK TABLE product");
    eventually("the opening", || shop.redis.products(1..=3) == [product(1, 9), product(2, 8), product(3, 5)]);
}

#[test]
fn ready_says_no_once_the_rule_has_ended() {
    let shop = Shop::new(Kind::Sqlite, 5);
    let until = (now() + 4.0).ceil();
    shop.schedule("", &format!("timezone = 'Asia/Shanghai'\nuntil = '{}'", shanghai(until)));
    let _daemon = shop.start_warm(5);
    sleep(until - now());
    assert_has(&shop.exits(1, "ready all --wait"), &["the rule has ended"]);
}

#[test]
fn verify_finds_a_staged_value_that_the_source_no_longer_gives() {
    let (shop, ..) = sale(Kind::Postgres, 30, 600.0, 600.0, "");
    shop.db.run("ALTER TABLE product ADD discount INT DEFAULT 5; UPDATE product SET discount = 0 WHERE id IN (2, 3)");
    let schedule = shop.read("schedules/shop.toml").replace("price - 5", "price - discount").replace("6s", "10h");
    shop.write("schedules/shop.toml", schedule + "\n");
    let _daemon = shop.start();
    shop.ok("ready all --wait=20s --verify");
    // The prices for now stay as they are. One had a sale price, and one had none.
    shop.db.run("UPDATE product SET discount = 1 WHERE id IN (1, 2)");
    let said = shop.exits(1, "ready all --verify");
    assert_has(&said, &["2 keys different", "product:1 ", "product:2 ", "staged value is outdated"]);
    shop.ok("warm");
    shop.ok("ready all --wait=20s --verify");
}

#[test]
fn every_key_is_switched_while_the_source_hangs_and_keys_are_being_kept_alive() {
    const ROWS: u64 = 12_000;
    let (shop, from, _) = sale(Kind::MariaDb, ROWS, 20.0, 600.0, "");
    shop.settings("timezone = 'Asia/Shanghai'\nrate = 40000");
    shop.write("schedules/shop.toml", shop.read("schedules/shop.toml").replace("6s", "10s"));
    let (_daemon, mut locker) = (shop.start(), shop.db.session());
    shop.ok("ready all --wait=15s");
    // From 2.5 s after the last read, some keys are always being extended unread.
    sleep(from - 4.5 - now());
    locker.run("LOCK TABLES product WRITE");
    sleep(from - now());
    let opening = prices(ROWS, 5);
    eventually("the switch", || shop.redis.products(1..=ROWS) == opening);
}

#[test]
fn values_with_a_logical_expiry_stay_staged_through_a_restart() {
    let (shop, from, _) = sale(Kind::Postgres, 30, 10.0, 600.0, "");
    let schedule = shop.read("schedules/shop.toml").replace("6s", "10h");
    shop.write("schedules/shop.toml", schedule.replace("[keep", "logical_expiry = { expire = 'until' }\n[keep"));
    let (mut daemon, mut locker) = (shop.start(), shop.db.session());
    shop.ok("ready all --wait=9s");
    daemon.stop();
    locker.run("BEGIN; LOCK TABLE product");
    let _daemon = shop.start();
    sleep(from - now());
    eventually("the switch", || {
        shop.redis.products(1..=30).iter().all(|held| held.as_ref().is_some_and(|held| held.contains(":5.00")))
    });
}

#[test]
fn a_key_that_the_application_rewrites_no_longer_counts_as_staged() {
    for (setting, expiry) in
        [("", &["EX", "36000"][..]), ("logical_expiry = { expire = 'until', physical_ttl = false }", &[])]
    {
        let (shop, ..) = sale(Kind::Postgres, 30, 600.0, 600.0, "");
        // The read that would stage it again is far off.
        let schedule = shop.read("schedules/shop.toml").replace("6s", "10h");
        shop.write("schedules/shop.toml", schedule.replace("[keep", &format!("settle = '5m'\n{setting}\n[keep")));
        let (_daemon, is_staged) = (shop.start(), |id| shop.json(&format!("explain product:{id}"))["staged"] == true);
        shop.ok("ready all --wait=20s");
        assert!(is_staged(1));
        let value = shop.redis.ask::<String>("GET product:1").replace("\"until\":1", "\"until\":2");
        shop.redis.try_run::<()>(&[&["SET", "product:1", &value], expiry].concat()).unwrap();
        eventually("it is not staged", || !is_staged(1));
        assert!(is_staged(2));
    }
}

#[test]
fn an_undo_cannot_bring_back_ids_that_the_key_no_longer_allows() {
    let shop = Shop::new(Kind::Sqlite, 5);
    let by_name = "key = 'product:{name}'\nquery = 'SELECT id, name FROM product WHERE name IN (:ids)'";
    shop.schedule(by_name, "whitelist = 'UNSET'");
    shop.write("names.txt", "p1\n");
    shop.ok("feed all names.txt");
    shop.ok("feed all schedules/ids.txt --force");
    shop.schedule("", "whitelist = 'UNSET'");
    assert_has(&shop.exits(1, "feed all --undo"), &["version 1 no longer fits", "\"p1\" is not a whole number"]);
    assert_has(&shop.ok("warm"), &["5 filled"]);
}

#[test]
fn a_rule_that_awaits_its_feed_is_told_that_its_source_is_already_short() {
    let shop = Shop::new(Kind::Sqlite, 500);
    shop.settings("rate = 100");
    shop.schedule("ttl = '2s'", "");
    shop.write("schedules/sale.toml", "[keep.sale]\ncache = 'product'\n");
    assert_has(&shop.exits(1, "check"), &["rule all: 500 keys read every", "rule sale: 0 keys read every 1.1s"]);
}
