//! What people use in keepwarm's place. None has a fence, a confirmation or a budget.

use std::process::Command;

use sqlx::{AssertSqlSafe, Connection, PgConnection};

use crate::catalog::{COLUMNS, Catalog};
use crate::support::*;

/// One join that emits SETs, streamed into `redis-cli --pipe`.
pub fn pipe(catalog: &Catalog) {
    let rows = format!(
        "(SELECT concat('product:', id) AS k, {} AS v FROM (SELECT {COLUMNS} FROM product JOIN wanted USING (id)) p",
        catalog.value_sql()
    );
    let set = "concat('*5\r\n$3\r\nSET\r\n$', octet_length(k), '\r\n', k, '\r\n$', octet_length(v), '\r\n', v, '\r\n$2\r\nEX\r\n$3\r\n600\r')";
    let (client, script) = match catalog.db.kind {
        // OFFSET 0 keeps each value from being built twice.
        Kind::Postgres => (
            format!("psql -XqAt -v FETCH_COUNT=5000 {}", catalog.db.admin_url),
            format!(
                "SET work_mem = '256MB'; SET jit = off; CREATE TEMP TABLE wanted (id bigint);\n\\copy wanted FROM schedules/ids.txt\nANALYZE wanted; SELECT {set} FROM {rows} OFFSET 0) r;"
            ),
        ),
        _ => (
            format!(
                "mariadb --no-defaults -h127.0.0.1 -P{} -uroot --quick --raw -N --local-infile {}",
                catalog.db.port, catalog.db.name
            ),
            format!(
                "CREATE TEMPORARY TABLE wanted (id BIGINT PRIMARY KEY); LOAD DATA LOCAL INFILE 'schedules/ids.txt' INTO TABLE wanted; SELECT {set} FROM {rows}) r;"
            ),
        ),
    };
    catalog.write(
        "pipe.sql",
        if catalog.db.kind == Kind::Postgres { script } else { script.replace('\r', "\\r").replace('\n', "\\n") },
    );
    output_of(
        Command::new("sh")
            .args(["-c", &format!("{client} < pipe.sql | redis-cli -p {} --pipe", catalog.redis.port)])
            .current_dir(&catalog.folder),
    );
}

pub fn python(catalog: &Catalog, count: usize) {
    let arguments = [catalog.db.admin_url.clone(), catalog.redis.url(), "schedules/ids.txt".into(), count.to_string()];
    output_of(
        Command::new("/usr/bin/python3")
            .arg(repository("benches/speed/warm.py"))
            .args(arguments)
            .current_dir(&catalog.folder),
    );
}

/// What cache libraries do: a lock, a prepared query and a SET for each key, on 16 workers.
pub fn lock_for_each_key(catalog: &Catalog, count: usize) {
    let worker = async |ids: &[u64]| {
        let mut database = PgConnection::connect(&catalog.db.url).await.unwrap();
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
        let mut redis = redis::Client::open(catalog.redis.url())
            .unwrap()
            .get_multiplexed_async_connection_with_config(&config)
            .await
            .unwrap();
        let sql = format!("SELECT {} FROM (SELECT {COLUMNS} FROM product WHERE id = $1) p", catalog.value_sql());
        for id in ids {
            let (key, lock) = (format!("product:{id}"), format!("lock:{id}"));
            redis::cmd("SET").arg((&lock, 1, "NX", "PX", 5000)).exec_async(&mut redis).await.unwrap();
            let value: String = sqlx::query_scalar(AssertSqlSafe(sql.as_str()))
                .bind(*id as i64)
                .fetch_one(&mut database)
                .await
                .unwrap();
            redis::pipe().set_ex(key, value, 600).del(lock).exec_async(&mut redis).await.unwrap();
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(futures_util::future::join_all(catalog.ids[..count].chunks(count.div_ceil(16)).map(worker)));
}
