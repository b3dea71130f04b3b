//! Promise 4: an error is never "no such row". And sources behind poolers, TLS and replication.

use crate::support::*;

#[test]
fn with_select_revoked_no_marker_is_written_and_no_key_is_lost() {
    let shop = Shop::new(Kind::Postgres, 100);
    shop.settings("HTTP");
    shop.schedule("ttl = '4s'\nmax_stale = '14s'", "");
    let mut daemon = shop.start_warm(100);
    let all: Vec<_> = (1..=100).map(|id| product(id, 10)).collect();
    shop.db.run(&format!("REVOKE SELECT ON product FROM {}", shop.db.name));
    throughout(5.0, "the values stay", || shop.redis.products(1..=100) == all);
    daemon.kill();
    let daemon = shop.start();
    throughout(3.0, "across a restart too", || shop.redis.products(1..=100) == all);
    assert_has(&shop.exits(1, "status"), &["permission denied"]);

    // Promise 7: the lapse at max_stale is announced first.
    shop.await_status("will expire unless");
    assert!(shop.metric("keys_lapsing") > 0.0 && shop.redis.count("product:*") > 0);
    within(12.0, "values are not kept past max_stale", || shop.redis.count("product:*") == 0);
    assert_has(&daemon.log(), &["will expire unless"]);
    shop.db.run(&format!("GRANT SELECT ON product TO {}", shop.db.name));
    shop.await_warm(100);
}

#[test]
fn a_sick_source_trips_its_breaker_and_delays_no_other() {
    let (shop, other) = (Shop::new(Kind::Postgres, 400), Database::new(Kind::Sqlite));
    let proxy = Proxy::to(shop.db.port);
    other.add_products(1);
    let settings = format!("rate = 400\ntimeout = '500ms'\n[source.other]\nurl = {:?}\nHTTP", other.url);
    shop.configure(&format!("url = {:?}", shop.redis.url()), &shop.db.url_on(proxy.port), &settings);
    shop.schedule(&format!("ttl = '4s'\nquery = {:?}", shop.db.counted_query("id, name, price", 400)), "");
    let cache = "source = 'other'\nkey = 'z:{id}'\nquery = 'SELECT id, name, price FROM product WHERE id IN (:ids)'\nttl = '2s'\nnull_marker = ''";
    shop.write("schedules/other.toml", format!("[cache.z]\n{cache}\n[keep.z]\ncache = 'z'\nids = [1]"));
    let _daemon = shop.start_warm(400);
    for (flow, price) in [(Flow::Stalled, 11), (Flow::Cut, 12)] {
        proxy.set(flow);
        eventually("the breaker opens", || shop.metric("source_breaker_open{source=\"shop\"") == 1.0);
        other.run(&format!("UPDATE product SET price = {price}"));
        shop.db.run(&format!("UPDATE product SET price = {price}"));
        eventually("the other source goes on", || shop.redis.get("z:1") == product(1, price));
        proxy.set(Flow::FREE);
        eventually("recovery", || {
            shop.redis.products(1..=400) == (1..=400).map(|id| product(id, price)).collect::<Vec<_>>()
        });
    }
    assert_eq!(shop.redis.stat("expired_keys"), 0);
    assert!(busiest_second(&shop.db.tallies()) <= 500, "recovery has no storm");
}

#[test]
fn it_works_through_pgbouncer_in_transaction_mode() {
    let (shop, folder, port) = (Shop::new(Kind::Postgres, 500), Server::folder(), free_port());
    let (name, target) = (&shop.db.name, shop.db.port);
    let settings = format!(
        "[databases]\n{name} = host=127.0.0.1 port={target} user={name}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1"
    );
    std::fs::write(folder.path().join("pool.ini"), settings).unwrap();
    let _pooler =
        Process::start(Server::command("pgbouncer", folder.path()).arg("pool.ini"), &folder.path().join("log"), "KILL");
    eventually("the pooler answers", || {
        Session::open(&shop.db.url_on(port).replace("s3cret", "x")).is_ok()
            || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
    shop.db.run("CREATE TYPE mood AS ENUM ('glad')");
    shop.configure(&format!("url = {:?}", shop.redis.url()), &shop.db.url_on(port), "batch = 10\nworkers = 8");
    shop.schedule(
        "query = \"SELECT id, name, price, 'glad'::mood FROM product WHERE id IN (:ids)\"\nomit = ['mood']",
        "refresh = '1s'",
    );
    let _daemon = shop.start_warm(500);
    shop.db.run("UPDATE product SET price = 11");
    shop.await_price(500, 11);
    assert_eq!(shop.json("status")["sources"][0]["errors"], 0);
}

#[test]
fn an_altered_table_is_followed() {
    for kind in Kind::ALL {
        let shop = Shop::new(kind, 30);
        shop.schedule("query = 'SELECT * FROM product WHERE id IN (:ids)'", "refresh = '1s'");
        let _daemon = shop.start_warm(30);
        shop.db.run("ALTER TABLE product DROP COLUMN version");
        shop.await_price(30, 10);
        shop.db.run("ALTER TABLE product ADD COLUMN stock DECIMAL(3, 1) DEFAULT 5");
        eventually("the new column", || shop.redis.get("product:30").unwrap().ends_with("\"stock\":5.0}"));
    }
}

#[test]
fn its_connections_cannot_write_even_as_the_owner() {
    for (kind, function) in [
        (
            Kind::Postgres,
            "CREATE FUNCTION wipe() RETURNS int LANGUAGE sql AS 'UPDATE product SET price = 0 RETURNING 1'",
        ),
        (Kind::MariaDb, "CREATE FUNCTION wipe() RETURNS INT BEGIN UPDATE product SET price = 0; RETURN 1; END"),
    ] {
        let shop = Shop::new(kind, 1);
        shop.db.run(function);
        shop.configure(&format!("url = {:?}", shop.redis.url()), &shop.db.admin_url, "");
        shop.schedule("query = 'SELECT id, wipe() AS x FROM (SELECT 1 AS id) t WHERE id IN (:ids)'", "");
        let warmed = shop.run("warm");
        assert!((warmed.stdout + &warmed.stderr).to_lowercase().replace('-', " ").contains("read only"), "{kind:?}");
        assert_eq!(shop.db.session().number("SELECT count(*) FROM product WHERE price = 10"), 1);
    }
}

/// While the replica is behind, nothing is read from it, and TTLs are extended.
fn check_lagging_replica(shop: &Shop, replica: &Server, pause: &str, resume: &str) {
    shop.configure(&format!("url = {:?}", shop.redis.url()), &shop.db.url_on(replica.port), "");
    shop.schedule("ttl = '4s'\nsettle = '1s'", "");
    eventually("check sees a replica", || shop.run("check").stdout.contains("source shop is a replica"));
    let _daemon = shop.start_warm(20);
    replica.session().run(pause);
    sleep(0.3);
    shop.db.run("UPDATE product SET price = 11 WHERE id = 1");
    shop.await_status("the source is a replica that is");
    shop.redis.run("DEL product:1");
    throughout(5.0, "only TTLs are extended", || shop.redis.holds(2..=20) && !shop.redis.holds([1]));
    replica.session().run(resume);
    shop.await_price(1, 11);
}

#[test]
fn a_lagging_postgres_replica_is_not_read() {
    let primary = Server::start(Kind::Postgres, &[]);
    let shop = Shop::on(Redis::start(), primary.database(), 20);
    check_lagging_replica(&shop, &primary.replica(), "SELECT pg_wal_replay_pause()", "SELECT pg_wal_replay_resume()");

    shop.settings("lag_query = 'SELECT 90'");
    assert_has(&shop.exits(1, "warm"), &["1m 30s behind"]);
}

#[test]
fn a_lagging_mariadb_replica_is_not_read_and_check_names_the_grant() {
    let (primary, replica) = (
        Server::start(Kind::MariaDb, &["--log-bin=log", "--server-id=1"]),
        Server::start(Kind::MariaDb, &["--server-id=2", "--read-only"]),
    );
    replica.session().run(&format!(
        "CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = {}, MASTER_USER = 'root'; START SLAVE",
        primary.port
    ));
    let shop = Shop::on(Redis::start(), primary.database(), 20);
    shop.configure(&format!("url = {:?}", shop.redis.url()), &shop.db.url_on(replica.port), "");
    eventually("check names the grant", || shop.run("check").stdout.contains("GRANT SLAVE MONITOR"));
    shop.db.run(&format!("GRANT SLAVE MONITOR ON *.* TO {}@'127.0.0.1'", shop.db.name));
    check_lagging_replica(&shop, &replica, "STOP SLAVE SQL_THREAD", "START SLAVE SQL_THREAD");
}

#[test]
fn databases_are_reached_over_verified_tls() {
    let keys = Server::folder();
    crate::redis_faults::certificates(keys.path(), || Server::command("openssl", keys.path()));
    let at = keys.path().display();
    for (kind, options, verify, authority) in [
        (
            Kind::Postgres,
            format!("--ssl=on --ssl_cert_file={at}/server.pem --ssl_key_file={at}/server.key"),
            "sslmode=verify-full",
            "sslrootcert",
        ),
        (
            Kind::MariaDb,
            format!("--ssl-cert={at}/server.pem --ssl-key={at}/server.key"),
            "ssl-mode=VERIFY_IDENTITY",
            "ssl-ca",
        ),
    ] {
        let server = Server::start(kind, &options.split(' ').collect::<Vec<_>>());
        let shop = Shop::on(Redis::start(), server.database(), 5);
        let redis = format!("url = {:?}", shop.redis.url());
        shop.configure(&redis, &format!("{}?{verify}", shop.db.url), "");
        assert_has(&shop.exits(1, "check"), &["certificate"]);
        shop.configure(&redis, &format!("{}?{verify}&{authority}={at}/ca.pem", shop.db.url), "");
        assert_has(&shop.ok("warm"), &["5 filled"]);
    }
}
