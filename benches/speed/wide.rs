//! `warm` on other sources, formats, sizes, ids and networks.

use std::time::Duration;

use crate::catalog::{COLUMNS, Catalog, LIFTED};
use crate::support::*;
use crate::{keys, report, timed};

/// Reports keys each second, cold and present, and a daemon's peak memory while it re-reads them all.
fn measure(name: &str, catalog: &Catalog, count: usize) {
    catalog.empty();
    let [(cold, cold_share), (present, _)] = ["filled", "unchanged"].map(|result| {
        let before = catalog.redis.process.cpu_seconds();
        let seconds = timed(|| assert_eq!(catalog.json("warm")["caches"][0][result], count, "{name}"));
        (count as f64 / seconds, (catalog.redis.process.cpu_seconds() - before) / seconds)
    });
    let daemon = catalog.start();
    catalog.ok("warm");
    report(name, format!("{cold:9.0} {present:9.0} {:6.0} {:4.0}%", daemon.memory("VmHWM"), 100.0 * cold_share));
}

fn heading() {
    report("keys/s cold, keys/s present, a daemon's peak MB, Redis busy while cold", "");
}

pub fn inputs() {
    heading();
    let count = keys() as usize / 10;
    for kind in [Kind::Sqlite, Kind::MariaDb, Kind::Postgres] {
        let catalog = Catalog::new(kind, count as u64);
        measure(&format!("{kind:?}"), &catalog, count);
        catalog.db.run("CREATE INDEX by_name ON product (name); CREATE INDEX by_stock ON product (stock, id)");
        let by = |key: &str, condition: &str, id: &dyn Fn(&u64) -> String| {
            catalog
                .write("schedules/other.tsv", catalog.ids.iter().map(|number| id(number) + "\n").collect::<String>());
            catalog.schedule(
                &format!("key = '{key}'\nquery = 'SELECT {COLUMNS} FROM product WHERE {condition} IN (:ids)'"),
                "whitelist = 'other.tsv'",
            );
        };
        by("product:{name}", "name", &|id| format!("Product number {id}"));
        measure("  text ids", &catalog, count);
        by("product:{stock}:{id}", "(stock, id)", &|id| format!("{}\t{id}", id % 500));
        measure("  composite ids", &catalog, count);
        if kind == Kind::Postgres {
            values(&catalog);
            networks(&catalog);
        }
    }
}

fn values(catalog: &Catalog) {
    let count = catalog.ids.len();
    let each_five = "SELECT id, 'member ' || n AS value, stock + n AS score FROM product, generate_series(1, 5) n WHERE id IN (:ids)";
    let whole = format!("SELECT {COLUMNS} FROM product WHERE id IN (:ids)");
    for (name, query, settings) in [
        ("raw", "SELECT id, description AS value FROM product WHERE id IN (:ids)", "format = 'raw'"),
        ("spring-json", &whole, "preset = 'spring-json'\nclass = 'com.shop.Product'"),
        ("logical expiry", &whole, "logical_expiry = true"),
        ("hash of 5 fields", &whole, "format = 'hash'"),
        ("json-array of 5 rows", each_five, "format = 'json-array'"),
        ("list of 5", each_five, "format = 'list'"),
        ("set of 5", each_five, "format = 'set'"),
        ("zset of 5", each_five, "format = 'zset'"),
    ] {
        catalog.schedule(&format!("query = {query:?}\n{settings}"), "");
        measure(&format!("  {name}"), catalog, count);
    }
    for (bytes, count) in [(100, count), (4096, count / 2), (262_144, count / 100)] {
        catalog.list("schedules/some.txt", catalog.ids[..count].iter().copied());
        catalog.schedule(
            &format!(
                "query = 'SELECT id, repeat(md5(name), {}) AS text FROM product WHERE id IN (:ids)'",
                (bytes - 20) / 32
            ),
            "whitelist = 'some.txt'",
        );
        measure(&format!("  {count} values of {bytes} bytes"), catalog, count);
    }
}

fn networks(catalog: &Catalog) {
    let (count, proxies) = (catalog.ids.len(), [catalog.redis.port, catalog.db.port].map(Proxy::to));
    catalog.use_version(false, "");
    proxies.iter().for_each(|proxy| proxy.set(Flow::Open(Duration::from_micros(2500))));
    catalog.configure(
        &format!("url = 'redis://127.0.0.1:{}'", proxies[0].port),
        &catalog.db.url_on(proxies[1].port),
        LIFTED,
    );
    measure("  a round trip of 5 ms to each server", catalog, count);

    let replica = Redis::with(&format!("sentinel monitor shop 127.0.0.1 {} 1", catalog.redis.port));
    catalog.configure(
        &format!("sentinel = {{ urls = [{:?}], master = 'shop' }}", replica.url()),
        &catalog.db.url,
        LIFTED,
    );
    measure("  through Sentinel", catalog, count);

    let service = Service::start(|path, _| (200, path.repeat(30).into()));
    catalog.configure(
        &format!("url = {:?}", catalog.redis.url()),
        &format!("http://127.0.0.1:{}", service.port),
        LIFTED,
    );
    catalog.list("schedules/some.txt", catalog.ids[..count / 10].iter().copied());
    catalog.schedule("query = 'UNSET'\npath = '/{id}'", "whitelist = 'some.txt'");
    measure("HTTP", catalog, count / 10);
}

pub fn scale() {
    heading();
    let catalog = Catalog::new(Kind::Postgres, 1);
    // Rows that are made up as they are read, so that ten million need no disk. With a short `ttl`, the largest
    // fill would last until every key was due again, and its second warm would do other work than the rest.
    catalog.schedule("query = 'SELECT id, md5(id::text) AS name FROM (SELECT unnest(ARRAY(SELECT n FROM number WHERE n IN (:ids))) AS id) ids'\nttl = '1d'", "");
    catalog.db.run(&format!(
        "CREATE UNLOGGED TABLE number AS SELECT n FROM {}; CREATE INDEX ON number (n)",
        Kind::Postgres.numbers(10 * keys())
    ));
    catalog.db.run("VACUUM ANALYZE number");
    for count in [100, keys() / 10, keys(), 10 * keys()] {
        let mut ids: Vec<u64> = (1..=count).collect();
        fastrand::Rng::with_seed(3).shuffle(&mut ids);
        catalog.list("schedules/ids.txt", ids);
        sleep(0.2);
        measure(&format!("{count} keys of 60 bytes"), &catalog, count as usize);
    }
}
