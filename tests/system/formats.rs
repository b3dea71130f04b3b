//! Unmodified applications can read what is written.

use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use crate::support::*;

#[test]
fn collections_are_filled_replaced_and_fenced() {
    let shop = Shop::new(Kind::Postgres, 4);
    let caches = [
        ("array", "json-array", "SELECT id % 2 AS id, name FROM product WHERE id % 2 IN (:ids) ORDER BY name"),
        ("hash", "hash", "SELECT id, name, price FROM product WHERE id IN (:ids)"),
        ("list", "list", "SELECT id % 2 AS id, name AS value FROM product WHERE id % 2 IN (:ids) ORDER BY name DESC"),
        ("set", "set", "SELECT id % 2 AS id, name AS value FROM product WHERE id % 2 IN (:ids)"),
        (
            "zset",
            "zset",
            "SELECT id % 2 AS id, name AS member, price + id / 10.0 AS score FROM product WHERE id % 2 IN (:ids)",
        ),
    ];
    let table = |(name, format, query)| {
        format!(
            "[cache.{name}]\nsource = 'shop'\nkey = '{name}:{{id}}'\nformat = '{format}'\nquery = '{query}'\nttl = '10m'\nnull_marker = 'none'\n[keep.{name}]\ncache = '{name}'\nids = [1, 9]\n"
        )
    };
    shop.write("schedules/shop.toml", caches.map(table).concat());
    let held = || {
        ["HMGET hash:1 name price", "LRANGE list:1 0 -1", "SORT set:1 ALPHA", "ZRANGE zset:1 0 -1", "MGET array:1"]
            .map(|command| shop.redis.ask::<Vec<String>>(command).join(" "))
    };
    shop.ok("warm");
    assert_eq!(held(), ["p1 10.00", "p3 p1", "p1 p3", "p1 p3", r#"[{"id":1,"name":"p1"},{"id":1,"name":"p3"}]"#]);
    assert_eq!(
        (shop.redis.ask::<f64>("ZSCORE zset:1 p3"), shop.redis.ask::<Vec<String>>("SMEMBERS set:9")),
        (10.3, vec!["none".into()])
    );
    assert_eq!(shop.ok("warm").matches("1 unchanged").count(), 5);
    shop.db.run("UPDATE product SET name = 'q1', price = 20 WHERE id = 1");
    assert_eq!(shop.ok("warm").matches("1 replaced").count(), 5);
    assert_eq!(held(), ["q1 20.00", "q1 p3", "p3 q1", "p3 q1", r#"[{"id":1,"name":"p3"},{"id":1,"name":"q1"}]"#]);
    assert!(caches.iter().all(|(name, ..)| shop.redis.ttl(&format!("{name}:1")) > 500.0));

    shop.schedule(&(crate::invalidation::slow_query(0.7) + "format = 'hash'\nkey = 'hash:{id}'"), "ids = [1]");
    shop.db.run("UPDATE product SET price = 21");
    std::thread::scope(|scope| {
        scope.spawn(|| shop.ok("warm"));
        crate::invalidation::await_sleeping_query(&shop);
        shop.db.run("UPDATE product SET price = 22");
        shop.redis.run("HSET hash:1 price 22.00");
        throughout(2.0, "the application's write stands", || held()[0] == "q1 22.00");
    });
}

#[test]
fn keys_with_several_placeholders_or_none() {
    for kind in Kind::ALL {
        let shop = Shop::new(kind, 3);
        shop.write("schedules/ids.txt", "name,id\np1,1\np2,2\np2,3\n");
        shop.schedule(
            "key = 'item:{id}:{name}'\nquery = 'SELECT id, name, price FROM product WHERE (id, name) IN (:ids)'",
            "",
        );
        let top = "source = 'shop'\nkey = 'home:top2'\nformat = 'json-array'\nquery = 'SELECT id FROM product ORDER BY id DESC LIMIT 2'\nttl = '1m'\nnull_marker = '[]'";
        shop.write("schedules/top.toml", format!("[cache.top]\n{top}\n[keep.top]\ncache = 'top'\n"));
        shop.ok("warm");
        let held = ["item:1:p1", "item:2:p2", "item:3:p2", "home:top2"].map(|key| shop.redis.get(key));
        assert_eq!(
            held,
            [product(1, 10), product(2, 10), Some(String::new()), Some(r#"[{"id":3},{"id":2}]"#.into())],
            "{kind:?}"
        );
    }
}

#[test]
fn json_is_shaped_by_the_settings() {
    let shop = Shop::new(Kind::Postgres, 1);
    let query = "query = \"SELECT id, price AS sale_price, NULL::int AS stock, timestamptz '2027-11-11 00:00+08' AS on_sale, '[1]' AS tags FROM product WHERE id IN (:ids)\"\n";
    for (settings, expected) in [
        ("omit = ['id', 'tags']", r#"{"sale_price":10.00,"stock":null,"on_sale":"2027-11-10T16:00:00Z"}"#),
        (
            "naming = 'camelCase'\nomit_nulls = true\ndecimals = 'string'\ntimestamps = 'epoch-ms'\ntypes = { tags = 'json', id = 'string' }",
            r#"{"id":"1","salePrice":"10.00","onSale":1825862400000,"tags":[1]}"#,
        ),
        (
            "omit = ['sale_price', 'stock', 'tags']\ntimestamps = '%Y-%m-%d %H:%M:%S'\ntimezone = 'Asia/Shanghai'",
            r#"{"id":1,"on_sale":"2027-11-11 00:00:00"}"#,
        ),
    ] {
        shop.schedule(&format!("{query}preset = 'go-zero'\nnull_marker = 'UNSET'\n{settings}"), "ids = [1, 2]");
        shop.ok("warm");
        assert_eq!(shop.redis.products([1, 2]), [Some(expected.into()), Some("*".into())]);
    }
}

#[test]
fn a_jvm_with_jackson_and_spring_reads_the_values_and_the_marker() {
    let shop = Shop::new(Kind::Postgres, 2);
    let columns = r#"id, name, price AS sale_price, ARRAY[name, '杯'] AS tags, '{"size": {"cm": 5}, "@class": "java.lang.Thread"}'::json AS attrs, '[{"cm": 6}]'::json AS parts"#;
    let cache = |name: &str, format: &str| {
        let spring = "preset = 'spring-json'\nclass = 'ReadCache$Product'\nclasses = { 'attrs.size' = 'ReadCache$Size', 'parts[]' = 'ReadCache$Size' }";
        let query = format!("SELECT {columns} FROM product WHERE id IN (:ids)");
        format!(
            "[cache.{name}]\nsource = 'shop'\nkey = '{name}::{{id}}'\nformat = '{format}'\nttl = '1m'\nquery = {query:?}\n{spring}\n[keep.{name}]\ncache = '{name}'\nids = [1, 9]\n"
        )
    };
    shop.write("schedules/shop.toml", cache("one", "json") + &cache("many", "json-array"));
    shop.ok("warm");
    let keys = ["one::1", "many::1", "one::9"];
    keys.iter().for_each(|key| shop.write(key, shop.redis.ask::<Vec<u8>>(&format!("GET {key}"))));
    let jars = ["jackson-core", "jackson-databind", "jackson-annotations", "spring3-context", "spring3-core"]
        .map(|jar| format!("/usr/share/java/{jar}.jar"))
        .join(":");
    output_of(
        Command::new("javac")
            .args(["-cp", &jars, "-d", "."])
            .arg(repository("tests/fixtures/ReadCache.java"))
            .current_dir(&shop.folder),
    );
    let read = output_of(
        Command::new("java")
            .args(["-Dfile.encoding=UTF-8", "-Dstdout.encoding=UTF-8", "-cp", &format!("{jars}:."), "ReadCache"])
            .args(keys)
            .current_dir(&shop.folder),
    );
    let product = "Product 1 p1 10.00 [p1, 杯] {size=5cm} [6cm]";
    assert_eq!(read.lines().collect::<Vec<_>>(), [product, &format!("[{product}]"), "NullValue.INSTANCE"]);
}

#[test]
fn a_logical_expiry_is_renewed_before_it_passes() {
    for (physical, has_ttl) in [("true", true), ("false", false)] {
        let shop = Shop::new(Kind::Sqlite, 20);
        shop.schedule(&format!("ttl = '3s'\nlogical_expiry = {{ expire = 'until', physical_ttl = {physical} }}"), "");
        let _daemon = shop.start_warm(20);
        throughout(5.0, "readers find it valid", || {
            let (ttl, held) = (shop.redis.ttl("product:1"), shop.redis.get("product:1").unwrap());
            let left = serde_json::from_str::<Value>(&held).unwrap()["until"].as_f64().unwrap() / 1000.0 - now();
            held.starts_with(&format!("{{\"data\":{}", product(1, 10).unwrap()))
                && left > 0.0
                && if has_ttl { ttl > 3.0 } else { ttl < 0.0 }
        });
        assert_eq!(shop.json("status")["caches"][0]["writes"]["replaced"], 0, "the expiry alone is no difference");
    }
}

#[test]
fn an_http_source_marks_a_row_missing_only_on_the_named_response() {
    let (redis, site, is_deploying, asked) =
        (Redis::start(), Site::empty(), Arc::new(Mutex::new(false)), Arc::new(Mutex::new(Vec::new())));
    let (deploying, log) = (is_deploying.clone(), asked.clone());
    let service = Service::start(move |path, head| {
        log.lock().push(path.to_owned());
        match path {
            _ if !head.contains("authorization: Bearer t0ken") => (401, Vec::new()),
            _ if *deploying.lock() => (404, b"no route".to_vec()),
            "/p/gone" => (404, b"no such product".to_vec()),
            _ => (200, [b"\xac\xed\0\x05", path.as_bytes()].concat()),
        }
    });
    site.write("token", "Bearer t0ken\n");
    let source = "header_files = { Authorization = 'token' }\nmissing = { status = 404, body = 'no such product' }";
    site.configure(&format!("url = {:?}", redis.url()), &format!("http://127.0.0.1:{}", service.port), source);
    site.schedule(
        "query = 'UNSET'\npath = '/p/{id}'\nttl = '3s'\nnull_marker = { hex = '00ff' }",
        "ids = ['a/b?c d', 'gone', '杯']",
    );
    let _daemon = site.start();
    site.await_warm(3);
    let held = || redis.try_run::<Vec<Vec<u8>>>(&["MGET", "product:a/b?c d", "product:gone", "product:杯"]).unwrap();
    let expected = [&b"\xac\xed\0\x05/p/a%2Fb%3Fc%20d"[..], b"\0\xff", b"\xac\xed\0\x05/p/%E6%9D%AF"];
    assert_eq!(held(), expected);
    assert_eq!(site.json("status")["sources"][0]["rate"], 50);
    *is_deploying.lock() = true;
    throughout(5.0, "a gateway's 404 changes nothing", || held() == expected);
    assert_has(&site.status(), &["HTTP 404"]);
    assert!(asked.lock().len() > 6);
}

#[test]
fn diff_compares_field_by_field_and_writes_nothing() {
    let shop = Shop::new(Kind::MariaDb, 5);
    shop.redis.set("products::1", "{}", 100);
    assert_has(
        &shop.ok("diff"),
        &["no live key matches product:{id}", "products::1", "product:1 is absent, and would get {\"id\":1"],
    );
    shop.redis.set("product:1", r#"{"id":"1","name":"old","stock":3}"#, 100);
    shop.redis.set("product:2", product(2, 10).unwrap(), 100);
    let changes = shop.redis.stat("rdb_changes_since_last_save");
    assert_has(
        &shop.exits(1, "diff"),
        &["1 the same", "id: other type", "name: other value", "stock: missing", "price: extra"],
    );
    assert_eq!(shop.redis.stat("rdb_changes_since_last_save"), changes);
}
