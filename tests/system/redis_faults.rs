//! Every topology and way in, and what Redis can do to kept keys.

use std::process::Command;

use crate::support::*;

/// The ACL that the manual gives as the least.
fn least_acl() -> String {
    let manual = std::fs::read_to_string(repository("docs/operations.md")).unwrap();
    let rule = manual.split("```").find(|block| block.contains("ACL SETUSER")).unwrap();
    rule.split_whitespace().skip_while(|word| *word != "ACL").collect::<Vec<_>>().join(" ")
}

#[test]
fn lost_keys_come_back_with_tracking_or_with_only_the_least_acl() {
    for is_restricted in [false, true] {
        let mut shop = Shop::new(Kind::Sqlite, 300);
        shop.schedule("ttl = '10h'", "");
        if is_restricted {
            // Redis 6.2 has no PEXPIRETIME to allow.
            let rule =
                if shop.redis.knows("PEXPIRETIME") { least_acl() } else { least_acl().replace(" +pexpiretime", "") };
            shop.redis.run(&rule);
            shop.redis.run("CONFIG REWRITE");
            shop.configure(
                &format!("url = {:?}\nusername = 'keepwarm'\npassword = 'PASSWORD'", shop.redis.url()),
                &shop.db.url,
                "",
            );
        }
        let _daemon = shop.start_warm(300);
        eventually("tracking is as allowed", || shop.json("status")["tracking"] == !is_restricted);
        for harm in ["DEL product:7", "PEXPIRE product:8 2000", "SCRIPT FLUSH", "FLUSHALL"] {
            shop.redis.run(harm);
            eventually(harm, || shop.redis.holds(1..=300) && shop.redis.ttl("product:8") > 500.0);
        }
        shop.redis.restart();
        shop.db.run("UPDATE product SET price = 11");
        shop.ok("warm");
        shop.await_status("All is well: 300 of 300");
        assert_eq!(shop.redis.get("product:300"), product(300, 11));
    }
}

#[test]
fn an_emptied_redis_is_refilled_hottest_first() {
    let mut shop = Shop::new(Kind::Sqlite, 1500);
    shop.settings("rate = 1000");
    shop.list("schedules/ids.txt", (1..=1500).rev());
    let _daemon = shop.start_warm(1500);
    shop.redis.restart();
    eventually("the hottest", || shop.redis.holds(1401..=1500));
    assert_eq!(shop.redis.products(1..=200).iter().flatten().count(), 0);
    eventually("the rest", || shop.redis.holds(1..=1500));
}

#[test]
fn a_key_that_is_deleted_constantly_cannot_take_the_budget() {
    let shop = Shop::new(Kind::Postgres, 5);
    shop.schedule(&format!("query = {:?}", shop.db.counted_query("id, name, price", 5)), "");
    let _daemon = shop.start_warm(5);
    for _ in 0..1000 {
        shop.redis.run("DEL product:1");
        sleep(0.004);
    }
    assert!(shop.db.ids_read() < 80, "{}", shop.db.ids_read());
    shop.await_price(1, 10);
}

#[test]
fn a_full_redis_keeps_the_hottest_and_does_not_thrash() {
    for policy in ["noeviction", "allkeys-lru"] {
        let shop = Shop::new(Kind::Postgres, 4000);
        shop.settings("rate = 4000\nbatch = 100\nHTTP");
        shop.schedule("query = \"SELECT id, repeat('x', 2000) AS filler FROM product WHERE id IN (:ids)\"", "");
        shop.redis.run(&format!("CONFIG SET maxmemory-policy {policy}"));
        shop.redis.run("CONFIG SET maxmemory 6mb");
        let _daemon = shop.start();
        shop.await_status("Redis is full");
        let reads = || shop.metric("source_ids_total");
        eventually("it backs off", || {
            let before = reads();
            sleep(2.0);
            reads() - before < 200.0
        });
        assert!(shop.redis.products(1..=200).iter().flatten().count() >= 195, "{policy}");
        assert_has(&shop.exits(1, "ready all"), &["Redis is full"]);
        assert_eq!(shop.get("/readyz").status, 503);
        shop.redis.run("CONFIG SET maxmemory 100mb");
        shop.await_warm(4000);
    }
}

#[test]
fn a_cluster_keeps_its_keys_through_resharding_and_failover() {
    let (mut cluster, shop) = (Cluster::start(1), Shop::new(Kind::Postgres, 1000));
    shop.configure(&cluster.setting(), &shop.db.url, "");
    shop.schedule("ttl = '20s'\ncopies = 1\nlock = 'lock:{key}'", "refresh = '2s'");
    let _daemon = shop.start_warm(1000);
    let all_cost = |cluster: &Cluster, price| {
        shop.db.run(&format!("UPDATE product SET price = {price}"));
        eventually("every key follows", || {
            (1..=1000).all(|id| cluster.try_run(&["GET", &format!("product:{id}")]) == Some(product(id, price)))
        });
    };
    cluster.reshard(500);
    all_cost(&cluster, 11);
    cluster.fail_over(0);
    all_cost(&cluster, 12);
    assert_eq!(shop.json("status")["caches"][0]["lapses"], 0);
    let master = cluster.with_role(true)[0].port;
    cluster.nodes.extract_if(.., |node| node.port == master).for_each(drop);
    all_cost(&cluster, 13);

    let node = cluster.with_role(true)[0].url();
    assert_has(&Site::empty().ok(&format!("doctor --redis {node}")), &["product:{id} ", "1,000"]);
    let wrong = Shop::new(Kind::Sqlite, 50);
    wrong.configure(&format!("url = {node:?}"), &wrong.db.url, "");
    assert_has(&wrong.exits(1, "check"), &["set cluster"]);
}

#[test]
fn it_follows_the_master_that_sentinel_names() {
    let mut shop = Shop::new(Kind::Sqlite, 100);
    let replica = Redis::with(&format!("replicaof 127.0.0.1 {}", shop.redis.port));
    eventually("replication", || replica.ask::<String>("INFO replication").contains("link_status:up"));
    let sentinel = Redis::with(&format!(
        "sentinel monitor shop 127.0.0.1 {} 1\nsentinel down-after-milliseconds shop 1000\nsentinel failover-timeout shop 3000",
        shop.redis.port
    ));
    shop.configure(&format!("sentinel = {{ urls = [{:?}], master = 'shop' }}", sentinel.url()), &shop.db.url, "");
    shop.schedule("", "refresh = '1s'");
    let _daemon = shop.start_warm(100);
    eventually("sentinel knows the replica", || {
        !sentinel.ask::<Vec<redis::Value>>("SENTINEL replicas shop").is_empty()
    });
    shop.redis.process.kill();
    shop.db.run("UPDATE product SET price = 11");
    eventually("the new master is kept", || replica.try_run(("GET", "product:100")).ok() == product(100, 11));
    shop.await_status("All is well");
}

/// Writes ca.pem, and a server.pem and server.key for 127.0.0.1 that it has signed.
pub fn certificates(folder: &std::path::Path, mut openssl: impl FnMut() -> Command) {
    let key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2";
    for arguments in [
        format!("req -x509 {key} -subj /CN=test-ca -keyout ca.key -out ca.pem"),
        format!(
            "req -x509 {key} -subj /CN=server -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -keyout server.key -out server.pem"
        ),
    ] {
        output_of(openssl().args(arguments.split(' ')).current_dir(folder));
    }
}

#[test]
fn tls_unix_sockets_and_database_numbers() {
    let (keys, port) = (Site::empty(), free_port());
    certificates(keys.folder.path(), || Command::new("openssl"));
    let at = keys.folder.path().display();
    let tls = format!(
        "tls-port {port}\ntls-cert-file {at}/server.pem\ntls-key-file {at}/server.key\ntls-auth-clients no\nunixsocket {at}/redis.sock"
    );
    let shop = Shop::on(Redis::with(&tls), Database::new(Kind::Sqlite), 5);
    shop.configure(&format!("url = 'rediss://127.0.0.1:{port}'"), &shop.db.url, "");
    assert_has(&shop.exits(1, "check"), &["certificate"]);
    for (database, setting) in [
        (2, format!("url = 'rediss://127.0.0.1:{port}/2'\nca_file = '{at}/ca.pem'")),
        (3, format!("url = 'unix://{at}/redis.sock?db=3'")),
    ] {
        shop.configure(&setting, &shop.db.url, "");
        let _daemon = shop.start_warm(5);
        shop.redis.run(&format!("SELECT {database}"));
        shop.redis.run("DEL product:1");
        shop.await_price(1, 10);
        eventually("tracking works too", || shop.json("status")["tracking"] == true);
    }
}
