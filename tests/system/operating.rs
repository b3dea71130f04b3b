//! What an operator sees, diagnoses with and installs.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::process::Command;

use crate::support::*;

#[test]
fn alerts_and_the_dashboard_name_real_metrics_that_prometheus_accepts() {
    let shop = Shop::new(Kind::Sqlite, 20);
    shop.settings("HTTP");
    shop.list("schedules/ids.txt", 1..=21);
    let _daemon = shop.start_warm(21);
    assert_eq!(
        ["keys_kept", "keys_warm", "keys_missing", "leader", "source_ids_total"].map(|name| shop.metric(name)),
        [21.0, 20.0, 1.0, 1.0, 42.0]
    );
    assert_eq!([shop.get("/healthz").status, shop.get("/readyz").status], [200, 200]);
    let metrics = shop.get("/metrics").body;
    shop.write("metrics", &metrics);
    output_of(
        Command::new("promtool").args(["check", "metrics"]).stdin(std::fs::File::open(shop.path("metrics")).unwrap()),
    );
    for arguments in ["check rules alerts.yml", "test rules alerts.test.yml"] {
        output_of(Command::new("promtool").args(arguments.split(' ')).current_dir(repository("monitoring")));
    }

    let [alerts, dashboard, manual] = ["monitoring/alerts.yml", "monitoring/dashboard.json", "docs/monitoring.md"]
        .map(|path| std::fs::read_to_string(repository(path)).unwrap());
    let name = regex::Regex::new(r"keepwarm_[a-z_]+").unwrap();
    for used in name.find_iter(&(alerts + &dashboard)) {
        assert_has(&metrics, &[&format!("# TYPE {} ", used.as_str().trim_end_matches("_bucket"))]);
    }
    metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE keepwarm_"))
        .for_each(|line| assert_has(&manual, &[&format!("`{}`", line.split(' ').next().unwrap())]));

    let dashboard: serde_json::Value = serde_json::from_str(&dashboard).unwrap();
    let queries = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules: Vec<_> = queries.map(|query| serde_json::json!({ "alert": "x", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m") })).collect();
    assert!(rules.len() > 10);
    shop.write("queries.yml", serde_json::json!({ "groups": [{ "name": "x", "rules": rules }] }).to_string());
    output_of(Command::new("promtool").args(["check", "rules", "--lint=none"]).arg(shop.path("queries.yml")));
}

#[test]
fn the_status_page_draws_in_a_browser_and_keys_stay_text() {
    let shop = Shop::new(Kind::Sqlite, 20);
    shop.settings("HTTP");
    shop.schedule(
        "key = 'product:{name}'\nquery = 'SELECT name FROM product WHERE name IN (:ids)'",
        "ids = ['p1', 'p2']\nuntil = '2099-01-01T00:00Z'",
    );
    let _daemon = shop.start_warm(2);
    shop.post_stats("product:<img src=x onerror=alert(1)>,50");
    shop.write("schedules/bad.toml", "[keep.x]\ncache = '<b>bold</b>'");
    shop.await_status("bad.toml");
    eventually("the key is hot", || shop.ok("hot").contains("<img"));
    let mut chromium = Command::new("chromium");
    chromium.args("--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --virtual-time-budget=1500 --dump-dom".split(' '));
    // Chromium cannot sandbox itself as root.
    chromium
        .args((shop.path("log").metadata().unwrap().uid() == 0).then_some("--no-sandbox"))
        .arg(format!("--user-data-dir={}", shop.path("browser").display()));
    let page = output_of(chromium.arg(format!("http://127.0.0.1:{}/", shop.port)));
    assert_has(
        &page,
        &[
            "2 of 2 keys warm",
            "<b>100%</b> of 2",
            "closes in",
            "<polyline",
            "<rect",
            "product:&lt;img src=x",
            "&lt;b&gt;bold",
        ],
    );
    assert!(!page.contains("<img") && !page.contains("<b>bold"));
}

#[test]
fn systemd_hears_readiness_a_summary_and_the_watchdog() {
    let shop = Shop::new(Kind::Sqlite, 5);
    let systemd = UnixDatagram::bind(shop.path("notify")).unwrap();
    systemd.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    let mut command = Command::new("sh");
    command
        .args(["-c", "WATCHDOG_PID=$$ exec \"$0\" \"$@\""])
        .arg(Site::binary_folder().join("keepwarm"))
        .current_dir(&shop.folder);
    let mut daemon = shop.spawn(
        command.env("NOTIFY_SOCKET", shop.path("notify")).env("WATCHDOG_USEC", "3000000").env("JOURNAL_STREAM", "1:2"),
    );
    let (mut heard, mut buffer) = (String::new(), [0; 1000]);
    let mut hear = |expected: &str| {
        eventually(expected, || {
            heard.contains(expected) || {
                let length = systemd.recv(&mut buffer).unwrap();
                heard += str::from_utf8(&buffer[..length]).unwrap();
                false
            }
        })
    };
    for message in ["READY=1", "STATUS=All is well: 5 of 5 keys warm", "WATCHDOG=1"] {
        hear(message);
    }
    daemon.stop();
    hear("STOPPING=1");
    assert_has(&daemon.log(), &["<6>started"]);
    assert_has(&shop.exits(1, "status"), &["no daemon is running"]);
}

#[test]
fn the_unit_is_valid_and_hardened() {
    let site = Site::empty();
    let unit = std::fs::read_to_string(repository("systemd/keepwarm.service")).unwrap();
    site.write(
        "keepwarm.service",
        unit.replace("/usr/bin/keepwarm", &format!("{}/keepwarm", Site::binary_folder().display())),
    );
    let verified =
        Outcome::of(Command::new("systemd-analyze").args(["verify", "--man=no"]).arg(site.path("keepwarm.service")));
    assert!(verified.code == Some(0) && !verified.stderr.contains("keepwarm.service"), "{verified:?}");
    output_of(
        Command::new("systemd-analyze")
            .args(["security", "--offline=true", "--threshold=20"])
            .arg(site.path("keepwarm.service")),
    );
}

#[test]
fn a_dip_is_recorded_with_the_keys_that_went() {
    let shop = Shop::new(Kind::Sqlite, 10);
    shop.schedule("", "ids = [1]");
    let daemon = shop.start_warm(1);
    shop.redis.set("product:7", product(7, 10).unwrap(), 5);
    eventually("the dip", || {
        (0..100).for_each(|_| _ = shop.redis.products([1, 7]));
        daemon.log().contains("the hit ratio fell")
    });
    assert_has(&shop.status(), &["Last dip", "product:7"]);
    // A key that goes at the very end of a second takes up to half a percent off the usual ratio first.
    assert!(shop.json("status")["dips"][0]["usual_ratio"].as_f64().unwrap() >= 0.995);
}

#[test]
fn doctor_surveys_an_untouched_redis_and_its_suggestion_works() {
    let shop = Shop::new(Kind::Sqlite, 300);
    for id in 1..=300 {
        shop.redis.set(
            &format!("product::{id}"),
            format!(
                r#"{{"@class":"com.shop.Product","id":{id},"name":"p{id}","price":["java.math.BigDecimal",10.00]}}"#
            ),
            600,
        );
        shop.redis.set(&format!("session:{:032x}", id * 7919), b"\xac\xed\0\x05sr", 100 + id * 10);
    }
    shop.redis.run("HSET config:site theme dark");
    shop.redis.set("report:big", vec![b'x'; 200_000], 900);
    let (site, changes) = (Site::empty(), shop.redis.stat("rdb_changes_since_last_save"));
    (0..300).for_each(|_| _ = shop.redis.get("product::1"));
    let doctor = format!("doctor --redis {}", shop.redis.url());
    let said = std::thread::scope(|scope| {
        let doctor = scope.spawn(|| site.ok(&doctor));
        while !doctor.is_finished() {
            shop.redis.products(1..=10);
            sleep(0.05);
        }
        doctor.join().unwrap()
    });
    assert_has(
        &said,
        &[
            "Spring JSON",
            "JDK-serialized",
            "CLIFF      300 keys of product::{id}",
            "NO-TTL     config:site",
            "report:big",
            "hit ratio is falling",
        ],
    );
    assert!(!said.contains("keys of session"), "{said}");
    assert_eq!(shop.redis.stat("rdb_changes_since_last_save"), changes);

    let table = said.split("\n\n").find(|block| block.starts_with("[cache.product]")).unwrap();
    shop.write("schedules/shop.toml", format!("{table}\n[keep.all]\ncache = 'product'\nwhitelist = 'ids.txt'"));
    assert_has(&shop.ok("warm"), &["300 unchanged"]);

    shop.redis.run("CONFIG SET maxmemory-policy allkeys-lru");
    shop.redis.run("CONFIG SET maxmemory 1");
    shop.redis.run("CONFIG SET maxmemory 0");
    assert_has(&site.ok(&doctor), &["EVICTIONS"]);
}

#[test]
fn init_gives_a_folder_that_works_and_overwrites_nothing() {
    let (shop, site) = (Shop::new(Kind::MariaDb, 5), Site::empty());
    site.ok(&format!("init --redis {} --source {}", shop.redis.url(), shop.db.url));
    site.ok("check");
    assert_has(&site.ok("warm"), &["3 filled"]);
    assert_has(&site.exits(1, "init"), &["already exists"]);
    assert_has(&site.read("keepwarm.toml"), &[&shop.db.url]);
}

#[test]
fn check_says_when_the_port_is_taken_by_another_program() {
    let shop = Shop::new(Kind::Sqlite, 3);
    shop.settings("HTTP");
    let other = std::net::TcpListener::bind(("127.0.0.1", shop.port)).unwrap();
    assert_has(&shop.ok("check"), &["could not listen on 127.0.0.1"]);
    drop(other);
    let _daemon = shop.start();
    assert!(!shop.ok("check").contains("could not listen"));
}

#[test]
fn a_damaged_report_record_does_not_stop_the_daemon() {
    let shop = Shop::new(Kind::Sqlite, 3);
    shop.start_warm(3).stop();
    let mut state = Session::open(&format!("sqlite:{}", shop.path("state/state.db").display())).unwrap();
    state.run("REPLACE INTO fact VALUES ('dips', '', '{'), ('history', 'all', '{')");
    let daemon = shop.start();
    eventually("both are reported", || daemon.log().matches("It starts afresh").count() >= 2);
    shop.await_warm(3);
}
