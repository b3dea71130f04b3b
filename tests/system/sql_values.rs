//! Every SQL value arrives exactly, and ids stay data.

use crate::support::*;

/// Each case is a column type, a literal and the JSON that must come of it.
fn check_values(kind: Kind, setup: &str, cases: &[(&str, &str, &str)]) {
    let shop = Shop::new(kind, 1);
    let columns: String = cases.iter().enumerate().map(|(index, case)| format!(", c{index} {}", case.0)).collect();
    let literals: String = cases.iter().map(|case| format!(", {}", case.1)).collect();
    shop.db
        .run(&format!("{setup} CREATE TABLE odd (id INT PRIMARY KEY{columns}); INSERT INTO odd VALUES (1{literals})"));
    shop.settings("timezone = 'Asia/Shanghai'");
    shop.schedule("query = 'SELECT * FROM odd WHERE id IN (:ids)'", "");
    // The host's zone and locale must not show.
    let warmed = Outcome::of(shop.command().arg("warm").env("TZ", "America/St_Johns").env("LC_ALL", "de_DE.UTF-8"));
    assert_eq!(warmed.code, Some(0), "{warmed:?}");
    let fields: String = cases.iter().enumerate().map(|(index, case)| format!(",\"c{index}\":{}", case.2)).collect();
    assert_eq!(shop.redis.get("product:1").unwrap(), format!("{{\"id\":1{fields}}}"));
}

const BIG_JSON: (&str, &str, &str) = (
    "JSON",
    r#"'{"n": [12345678901234567890123, 1.10], "s": "a b"}'"#,
    r#"{"n":[12345678901234567890123,1.10],"s":"a b"}"#,
);
const WIDE_DECIMAL: (&str, &str, &str) =
    ("DECIMAL(38,10)", "-1234567890123456789012345678.0123456789", "-1234567890123456789012345678.0123456789");
const EMOJI: (&str, &str, &str) = ("TEXT", "'杯\"😀'", r#""杯\"😀""#);

#[test]
fn postgres_values() {
    let cases = [
        BIG_JSON,
        WIDE_DECIMAL,
        EMOJI,
        ("DECIMAL(10,2)", "19.90", "19.90"),
        ("NUMERIC", "0.00005", "0.00005"),
        ("NUMERIC(20)", "18446744073709551615", "18446744073709551615"),
        ("NUMERIC", "'NaN'", "\"NaN\""),
        ("FLOAT8", "'-Infinity'", "\"-Infinity\""),
        ("FLOAT4", "0.1", "0.1"),
        ("JSONB", "'{\"n\": 12345678901234567890123}'", "{\"n\":12345678901234567890123}"),
        ("UUID", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "\"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11\""),
        ("mood", "'glad'", "\"glad\""),
        ("mood[]", "'{glad}'", "[\"glad\"]"),
        ("INT[]", "'{{1,NULL},{3,4}}'", "[[1,null],[3,4]]"),
        ("CHAR(4)", "'ab'", "\"ab  \""),
        ("BYTEA", "'\\x00ff'", "\"AP8=\""),
        ("BOOLEAN", "true", "true"),
        ("DATE", "'infinity'", "\"infinity\""),
        ("TIME", "'01:02:03.5'", "\"01:02:03.5\""),
        ("TIMESTAMP", "'2027-11-11 00:00'", "\"2027-11-11T00:00:00+08:00\""),
        ("TIMESTAMPTZ", "'2027-11-11 00:00:00.123456Z'", "\"2027-11-11T08:00:00.123456+08:00\""),
        ("INT", "NULL", "null"),
    ];
    check_values(Kind::Postgres, "CREATE TYPE mood AS ENUM ('glad');", &cases);
}

#[test]
fn mariadb_values() {
    let cases = [
        BIG_JSON,
        WIDE_DECIMAL,
        EMOJI,
        ("DECIMAL(10,2)", "19.90", "19.90"),
        ("BIGINT UNSIGNED", "18446744073709551615", "18446744073709551615"),
        ("TINYINT(1)", "4", "4"),
        ("TINYINT(1)", "-4", "-4"),
        ("MEDIUMINT", "-5", "-5"),
        ("DATE", "'0000-00-00'", "\"0000-00-00\""),
        ("DATETIME", "'0000-00-00 00:00:00'", "\"0000-00-00 00:00:00\""),
        ("DATETIME(6)", "'2027-11-11 00:00:00.000001'", "\"2027-11-11T00:00:00.000001+08:00\""),
        ("TIMESTAMP NULL", "'2027-11-11 00:00:00'", "\"2027-11-11T08:00:00+08:00\""),
        ("TIME", "'-100:02:03'", "\"-100:02:03\""),
        ("YEAR", "2027", "2027"),
        ("FLOAT", "0.1", "0.1"),
        ("UUID", "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'", "\"a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11\""),
        ("ENUM('glad')", "'glad'", "\"glad\""),
        ("SET('a', 'b')", "'a,b'", "\"a,b\""),
        ("CHAR(4)", "'ab'", "\"ab\""),
        ("VARCHAR(4) COLLATE utf8mb4_bin", "'é'", "\"é\""),
        ("VARBINARY(4)", "x'00ff'", "\"AP8=\""),
        ("BIT(9)", "257", "257"),
        ("INT", "NULL", "null"),
    ];
    check_values(Kind::MariaDb, "SET sql_mode = '';", &cases);
}

#[test]
fn sqlite_values() {
    let cases = [
        BIG_JSON,
        EMOJI,
        ("DECIMAL(10,2)", "19.90", "19.90"),
        ("INTEGER", "-9223372036854775808", "-9223372036854775808"),
        ("TINYINT(1)", "4", "4"),
        ("BOOLEAN", "1", "true"),
        ("REAL", "9e999", "\"Infinity\""),
        ("BLOB", "x'00ff'", "\"AP8=\""),
        ("DATETIME", "'2027-11-11 00:00:00'", "\"2027-11-11T00:00:00+08:00\""),
        ("INT", "NULL", "null"),
    ];
    check_values(Kind::Sqlite, "", &cases);
}

fn shop_of(kind: Kind, id_type: &str, rows: &str, ids: &str) -> Shop {
    let shop = Shop::new(kind, 1);
    shop.db.run(&format!("CREATE TABLE odd (id {id_type}, value TEXT); INSERT INTO odd VALUES {rows}"));
    shop.schedule(
        "query = 'SELECT id, value FROM odd WHERE id IN (:ids)'\nformat = 'raw'\nnull_marker = 'none'",
        &format!("ids = {ids}"),
    );
    shop
}

fn values(shop: &Shop, ids: &[&str]) -> Vec<String> {
    ids.iter().map(|id| shop.redis.get(&format!("product:{id}")).unwrap_or("absent".into())).collect()
}

#[test]
fn the_largest_unsigned_number_is_an_id() {
    for (kind, id_type) in
        [(Kind::MariaDb, "BIGINT UNSIGNED"), (Kind::MariaDb, "DECIMAL(20)"), (Kind::Postgres, "NUMERIC(20)")]
    {
        let shop = shop_of(
            kind,
            id_type,
            "(18446744073709551615, 'a'), (18446744073709551614, 'b')",
            "['18446744073709551615', '18446744073709551613']",
        );
        shop.ok("warm");
        assert_eq!(values(&shop, &["18446744073709551615", "18446744073709551613"]), ["a", "none"], "{id_type}");
    }
}

#[test]
fn awkward_ids_stay_data() {
    let ids = ["o'brien", "'); DROP TABLE odd; --", "{a}", "100%", "a b", "\"q\"", "a,b", "NULL", "杯"];
    for kind in Kind::ALL {
        let rows: Vec<String> =
            ids.iter().enumerate().map(|(index, id)| format!("('{}', '{index}')", id.replace('\'', "''"))).collect();
        let shop = shop_of(kind, "VARCHAR(40)", &rows.join(", "), &format!("{:?}", [&ids[..], &["%", "a\\"]].concat()));
        shop.ok("warm");
        assert_eq!(values(&shop, &ids), (0..ids.len()).map(|index| index.to_string()).collect::<Vec<_>>(), "{kind:?}");
        assert_eq!(values(&shop, &["%", "a\\"]), ["none", "none"]);
    }
}

#[test]
fn the_database_decides_what_matches() {
    for (kind, id_type, expected) in [
        (Kind::MariaDb, "VARCHAR(9) COLLATE utf8mb4_general_ci", ["x", "x", "x", "x", "none"]),
        (Kind::Sqlite, "TEXT COLLATE NOCASE", ["x", "x", "x", "none", "none"]),
        (Kind::Postgres, "CHAR(6)", ["x", "none", "none", "x", "none"]),
    ] {
        let ids = ["foo", "FOO", "Foo", "foo ", "bar"];
        let shop = shop_of(kind, id_type, "('foo', 'x')", &format!("{ids:?}"));
        shop.ok("warm");
        assert_eq!(values(&shop, &ids), expected, "{kind:?}");
    }
}

#[test]
fn mysql_reading_12abc_as_12_caches_nothing() {
    let shop = shop_of(Kind::MariaDb, "INT", "(12, 'twelve')", "['12abc']");
    shop.exits(78, "warm");
    shop.schedule(
        "query = 'SELECT CAST(id AS CHAR) AS id, value FROM odd WHERE odd.id IN (:ids)'\nformat = 'raw'",
        "ids = ['12', '12abc']",
    );
    assert_has(&shop.exits(1, "warm"), &["1 failed", "product:12abc"]);
    assert_eq!(values(&shop, &["12", "12abc"]), ["twelve", "absent"]);
}

#[test]
fn a_bad_row_fails_alone_with_its_id() {
    for kind in Kind::ALL {
        let shop = shop_of(kind, "INT", "(1, 'a'), (2, NULL), (3, 'b'), (3, 'c'), (4, 'd')", "[1, 2, 3, 4]");
        assert_has(
            &shop.exits(1, "warm"),
            &["2 filled", "product:2: column value is NULL", "product:3: the query gives 2 rows"],
        );
        assert_eq!(values(&shop, &["1", "2", "3", "4"]), ["a", "absent", "absent", "d"]);
    }
    let shop = Shop::new(Kind::Postgres, 100);
    shop.schedule("query = 'SELECT id, 1 / (id - 7) AS x, repeat(name, CASE id WHEN 9 THEN 9000000 ELSE 1 END) AS name FROM product WHERE id IN (:ids)'", "");
    assert_has(
        &shop.exits(1, "warm"),
        &["98 filled", "product:7: division by zero", "product:9: the value has", "limit of 16 MiB"],
    );
}
