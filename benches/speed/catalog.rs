//! The benchmarks' data: a table of products whose values have about 270 bytes, and half of its ids in random order.

use std::ops::Deref;

use crate::support::*;

pub const COLUMNS: &str = "id, name, price, stock, description";
pub const LIFTED: &str = "rate = 100000000\n";

pub struct Catalog {
    pub ids: Vec<u64>,
    pub shop: Shop,
    _server: Option<Server>,
}

impl Catalog {
    pub fn new(kind: Kind, keys: u64) -> Self {
        let memory = if kind == Kind::Postgres {
            ["--shared_buffers=2GB", "--max_wal_size=8GB"]
        } else {
            ["--innodb-buffer-pool-size=2G", "--innodb-log-file-size=1G"]
        };
        let server = (kind != Kind::Sqlite).then(|| Server::start(kind, &memory));
        let shop = Shop {
            redis: Redis::start(),
            db: server.as_ref().map_or_else(|| Database::new(kind), Server::database),
            site: Site::empty(),
        };
        let (name, text) = match kind {
            Kind::Sqlite => ("'Product number ' || n", "hex(randomblob(88))"),
            _ => ("concat('Product number ', n)", "concat(repeat(md5(concat(n)), 5), ' in stock, boxed')"),
        };
        shop.db.run(&format!(
            "CREATE TABLE product (id {} PRIMARY KEY, name VARCHAR(100), price DECIMAL(10, 2), stock INT, description VARCHAR(300), version INT);
             INSERT INTO product SELECT n, {name}, (n % 9000) / 100.0, n % 500, {text}, 1 FROM {}",
            if kind == Kind::Sqlite { "INTEGER" } else { "BIGINT" },
            kind.numbers(2 * keys)
        ));
        match kind {
            Kind::Postgres => ["VACUUM ANALYZE product", "CHECKPOINT"].iter().for_each(|sql| shop.db.run(sql)),
            Kind::MariaDb => shop.db.run("ANALYZE TABLE product"),
            Kind::Sqlite => {}
        }
        let mut ids: Vec<u64> = (1..=2 * keys).collect();
        fastrand::Rng::with_seed(1).shuffle(&mut ids);
        ids.truncate(keys as usize);
        shop.list("schedules/ids.txt", ids.iter().copied());
        let catalog = Self { ids, shop, _server: server };
        catalog.settings(LIFTED);
        catalog.use_version(false, "");
        catalog
    }

    pub fn use_version(&self, uses_version: bool, keep: &str) {
        let (column, settings) =
            if uses_version { (", version", "version = 'version'\nomit = ['version']") } else { ("", "") };
        self.schedule(&format!("query = 'SELECT {COLUMNS}{column} FROM product WHERE id IN (:ids)'\n{settings}"), keep);
    }

    pub fn change_one_percent(&self) {
        self.db.run(&format!(
            "UPDATE product SET stock = stock + 1, version = version + 1 WHERE id % 100 = {}",
            fastrand::u8(..100)
        ));
        if self.db.kind == Kind::Postgres {
            self.db.run("VACUUM product");
        }
    }

    pub fn empty(&self) {
        self.redis.run("FLUSHALL");
        let _ = std::fs::remove_dir_all(self.path("state"));
    }

    /// The value as the database itself builds it, for a row `p` of the columns.
    pub fn value_sql(&self) -> &'static str {
        match self.db.kind {
            Kind::Postgres => "row_to_json(p)::text",
            _ => {
                r#"concat('{"id":', id, ',"name":', json_quote(name), ',"price":', price, ',"stock":', stock, ',"description":', json_quote(description), '}')"#
            }
        }
    }

    /// Checks that the first `count` ids are all there, and 2,000 of them byte by byte.
    pub fn verify(&self, count: usize) {
        assert!(self.redis.ask::<usize>("DBSIZE") >= count);
        let mut sample: Vec<u64> = self.ids[..count].iter().copied().step_by(count.div_ceil(2000)).collect();
        sample.sort_unstable();
        let list = sample.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
        let expected = self.db.session().run(&format!(
            "SELECT {} FROM (SELECT {COLUMNS} FROM product WHERE id IN ({list})) p ORDER BY id",
            self.value_sql()
        ));
        assert!(self.redis.products(sample).into_iter().flatten().eq(expected), "a value is wrong");
    }

    /// The keys each second at which `work` gives the first `count` ids their right values.
    pub fn speed<T>(&self, count: usize, work: impl FnOnce() -> T) -> f64 {
        let seconds = crate::timed(work);
        self.verify(count);
        count as f64 / seconds
    }
}

impl Deref for Catalog {
    type Target = Shop;

    fn deref(&self) -> &Shop {
        &self.shop
    }
}
