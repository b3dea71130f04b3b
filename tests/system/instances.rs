//! Several instances, and state that must not be lost.

use crate::invalidation::{await_sleeping_query, slow_query};
use crate::support::*;

fn twin(shop: &Shop) -> Site {
    let twin = Site::empty();
    ["keepwarm.toml", "schedules/shop.toml", "schedules/ids.txt"]
        .iter()
        .for_each(|name| twin.write(name, shop.read(name)));
    twin
}

fn role(site: &Site) -> String {
    site.json("status")["role"].as_str().unwrap().to_owned()
}

#[test]
fn a_standby_reads_nothing_until_it_takes_over() {
    let shop = Shop::new(Kind::Postgres, 100);
    shop.schedule("ttl = '20s'", "");
    let (mut leader, standby) = (shop.start_warm(100), twin(&shop));
    let _standby = standby.start();
    standby.await_status("standing by");
    for harm in ["FLUSHALL", "DEL keepwarm:default:leader"] {
        shop.redis.run(harm);
        throughout(2.0, "one leader", || [role(&shop), role(&standby)] == ["leader", "standby"]);
    }
    assert_eq!(standby.json("status")["sources"][0]["ids_read"], 0);
    leader.kill();
    eventually("the takeover", || role(&standby) == "leader" && shop.redis.holds(1..=100));
    standby.await_warm(100);
    assert_eq!(standby.json("status")["caches"][0]["lapses"], 0);
}

#[test]
fn a_frozen_leader_that_wakes_undoes_nothing() {
    let shop = Shop::new(Kind::Postgres, 20);
    shop.schedule(&slow_query(0.5), "refresh = '1s'");
    let (leader, standby) = (shop.start_warm(20), twin(&shop));
    let _standby = standby.start();
    shop.db.run("UPDATE product SET price = 11");
    await_sleeping_query(&shop);
    leader.signal("STOP");
    shop.db.run("UPDATE product SET price = 12");
    (1..=20).for_each(|id| shop.redis.run(&format!("DEL product:{id}")));
    let all: Vec<_> = (1..=20).map(|id| product(id, 12)).collect();
    eventually("the standby refills", || shop.redis.products(1..=20) == all);
    leader.signal("CONT");
    throughout(3.0, "the new prices stand", || shop.redis.products(1..=20) == all);
    assert_eq!([role(&shop), role(&standby)], ["standby", "leader"]);
}

#[test]
fn differences_and_name_clashes_are_obvious() {
    let shop = Shop::new(Kind::Sqlite, 20);
    let (_leader, other) = (shop.start_warm(20), twin(&shop));
    other.list("schedules/ids.txt", 1..=10);
    let mut second = other.start();
    shop.await_status("the lists of the standby");
    assert_has(&other.run("ready all").stdout, &["the lists of the leader"]);
    other.schedule("key = 'other:{id}'", "");
    other.await_status("name clash");
    second.stop();
    other.write("keepwarm.toml", "name = 'other'\n".to_owned() + &other.read("keepwarm.toml"));
    let _second = other.start();
    other.await_status("All is well: 10 of 10");
}

#[test]
fn no_acknowledged_feed_is_lost_to_a_kill() {
    let (shop, mut rng, mut acknowledged) = (Shop::new(Kind::Sqlite, 1), fastrand::Rng::with_seed(5), Vec::new());
    shop.schedule("", "whitelist = 'UNSET'");
    for round in 0..6 {
        let (mut daemon, pause) = (shop.start(), rng.f64() / 4.0);
        std::thread::scope(|scope| {
            let killer = scope.spawn(|| (sleep(pause), daemon.kill()));
            for id in (round * 1000..).take_while(|_| !killer.is_finished()) {
                shop.list("one.txt", [id]);
                // Written long ago, so that it is not waited for.
                std::fs::File::open(shop.path("one.txt")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
                acknowledged.extend((shop.run("feed all one.txt --add").code == Some(0)).then_some(id));
            }
        });
    }
    assert!(acknowledged.len() > 3);
    shop.list("all.txt", acknowledged);
    assert_eq!(shop.json("feed all all.txt --dry-run")["added"]["count"], 0);
}

#[test]
fn a_full_disk_refuses_a_feed_and_keeps_the_last() {
    let shop = Shop::new(Kind::Sqlite, 10);
    shop.schedule("ttl = '3s'", "whitelist = 'UNSET'");
    shop.ok("feed all schedules/ids.txt");
    // A limit on file size fails writes as a full disk does, and needs no privilege.
    let mut limited = std::process::Command::new("sh");
    limited
        .args(["-c", "trap '' XFSZ; ulimit -f 1500; exec \"$0\" \"$@\""])
        .arg(Site::binary_folder().join("keepwarm"))
        .current_dir(&shop.folder);
    let mut daemon = shop.spawn(&mut limited);
    shop.await_warm(10);
    shop.list("large.txt", 1..300_000);
    assert_has(&shop.exits(1, "feed all large.txt"), &["was not stored"]);
    throughout(4.0, "keys are still kept", || shop.redis.holds(1..=10));
    daemon.kill();
    let _daemon = shop.start_warm(10);
}

#[test]
fn state_from_a_newer_release_is_refused_and_left() {
    let shop = Shop::new(Kind::Sqlite, 5);
    shop.ok("warm");
    let mut state = Session::open(&format!("sqlite:{}", shop.path("state/state.db").display())).unwrap();
    state.run("INSERT INTO _sqlx_migrations (version, description, success, checksum, execution_time) VALUES (9999, 'future', 1, x'00', 0)");
    assert_has(&shop.exits(1, "run"), &["newer keepwarm", "9999"]);
    assert_eq!(state.number("SELECT max(version) FROM _sqlx_migrations"), 9999);
}
