//! PostgreSQL, MariaDB and SQLite. Tests share one server of each kind, with a database each, unless they harm it.

use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, Row, SqliteConnection};
use tempfile::TempDir;

use super::{Process, eventually, free_port, output_of, server_command};

const NOBODY: u32 = 65_534;
static RUNTIME: LazyLock<tokio::runtime::Runtime> =
    LazyLock::new(|| tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Postgres,
    MariaDb,
    Sqlite,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Postgres, Self::MariaDb, Self::Sqlite];

    /// A table of the numbers 1 to `last`, in a column `n`.
    pub fn numbers(self, last: u64) -> String {
        match self {
            Self::Postgres => format!("generate_series(1, {last}::bigint) AS n"),
            Self::MariaDb => format!("(SELECT CAST(seq AS SIGNED) AS n FROM seq_0_to_{last} WHERE seq > 0) AS numbers"),
            Self::Sqlite => format!(
                "(WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up WHERE n < {last}) SELECT n FROM up WHERE n > 0)"
            ),
        }
    }
}

pub struct Server {
    pub kind: Kind,
    pub port: u16,
    pub process: Process,
    pub folder: TempDir,
    options: Vec<String>,
}

impl Server {
    /// A folder, and a command to run in it. The servers refuse to run as root.
    pub fn folder() -> TempDir {
        let folder = TempDir::new().unwrap();
        if folder.path().metadata().unwrap().uid() == 0 {
            chown(&folder, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        folder
    }

    pub fn command(program: &str, folder: &Path) -> Command {
        let versions = Path::new("/usr/lib/postgresql")
            .read_dir()
            .into_iter()
            .flatten()
            .map(|version| version.unwrap().path().join("bin"));
        let found = versions
            .chain([PathBuf::from("/usr/sbin")])
            .map(|bin| bin.join(program))
            .filter(|path| path.exists())
            .max();
        let chosen =
            std::env::var_os("POSTGRES_BIN").map(|bin| Path::new(&bin).join(program)).filter(|path| path.exists());
        let found = chosen.or(found);
        let (mut command, owner) = (server_command(found.unwrap_or(program.into())), folder.metadata().unwrap());
        command.current_dir(folder).env("LC_ALL", "C.UTF-8").env("TMPDIR", folder);
        if owner.uid() == NOBODY {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// `options` go on the server's command line.
    pub fn start(kind: Kind, options: &[&str]) -> Self {
        let folder = Self::folder();
        let data = format!("--datadir={}/data", folder.path().display());
        let (program, arguments) = match kind {
            Kind::Postgres => ("initdb", vec!["-D", "data", "-U", "root", "-A", "trust", "-E", "UTF8", "--no-sync"]),
            _ => (
                "mariadb-install-db",
                vec!["--no-defaults", &data, "--auth-root-authentication-method=normal", "--skip-test-db"],
            ),
        };
        output_of(Self::command(program, folder.path()).args(arguments));
        Self::serve(kind, folder, options)
    }

    fn serve(kind: Kind, folder: TempDir, options: &[&str]) -> Self {
        let (port, options) = (free_port(), options.iter().map(|&option| option.to_owned()).collect::<Vec<_>>());
        let mut server =
            Self { kind, port, process: Self::spawn(kind, folder.path(), port, &options), folder, options };
        server.await_answer();
        server
    }

    fn spawn(kind: Kind, folder: &Path, port: u16, options: &[String]) -> Process {
        let (port, log) = (format!("--port={port}"), folder.join("log"));
        if kind == Kind::Postgres {
            let settings = [
                "-D",
                "data",
                &port,
                "--listen_addresses=127.0.0.1",
                "--unix_socket_directories=",
                "--fsync=off",
                "--max_connections=200",
            ];
            let settings =
                [&settings[..], &["--log_error_verbosity=terse", "--log_min_error_statement=panic"]].concat();
            return Process::start(Self::command("postgres", folder).args(settings).args(options), &log, "QUIT");
        }
        let data = format!("--datadir={}/data", folder.display());
        let settings = [
            "--no-defaults",
            &data,
            &port,
            "--bind-address=127.0.0.1",
            "--socket=sock",
            "--skip-name-resolve",
            "--character-set-server=utf8mb4",
            "--innodb-flush-log-at-trx-commit=2",
        ];
        Process::start(Self::command("mariadbd", folder).args(settings).args(options), &log, "KILL")
    }

    fn await_answer(&mut self) {
        eventually("the database answers", || {
            assert!(!self.process.has_ended(), "the database did not start:\n{}", self.process.log());
            Session::open(&self.admin_url()).is_ok()
        });
    }

    pub fn restart(&mut self) {
        self.process.kill();
        self.process = Self::spawn(self.kind, self.folder.path(), self.port, &self.options);
        self.await_answer();
    }

    /// Stops or continues a PostgreSQL server and the processes that it has started.
    pub fn signal_all(&self, name: &str) {
        self.process.signal(name);
        let children = output_of(Command::new("ps").args(["-o", "pid=", "--ppid", &self.process.id().to_string()]));
        let _ = Command::new("kill").args(["-s", name]).args(children.split_whitespace()).output();
    }

    /// A streaming replica of a PostgreSQL server.
    pub fn replica(&self) -> Self {
        let folder = Self::folder();
        output_of(Self::command("pg_basebackup", folder.path()).args([
            "-D",
            "data",
            "-R",
            "--checkpoint=fast",
            "--no-sync",
            "-d",
            &self.admin_url(),
        ]));
        Self::serve(self.kind, folder, &[])
    }

    fn url(&self, user: &str, database: &str) -> String {
        format!(
            "{}://{user}@127.0.0.1:{}/{database}",
            if self.kind == Kind::Postgres { "postgres" } else { "mysql" },
            self.port
        )
    }

    fn admin_url(&self) -> String {
        self.url("root", if self.kind == Kind::Postgres { "postgres" } else { "mysql" })
    }

    pub fn session(&self) -> Session {
        Session::open(&self.admin_url()).unwrap()
    }

    /// A new database, and a user of the same name who may only read it.
    pub fn database(&self) -> Database {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let (name, mut admin) = (format!("shop{}", NEXT.fetch_add(1, Relaxed)), self.session());
        admin.run(&format!("CREATE DATABASE {name}"));
        let (url, admin_url, log) =
            (self.url(&format!("{name}:s3cret"), &name), self.url("root", &name), self.folder.path().join("log"));
        let database =
            Database { kind: self.kind, port: self.port, url, admin_url, name: name.clone(), log, folder: None };
        database.run(&match self.kind {
            Kind::Postgres => format!("CREATE USER {name}; ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {name}"),
            _ => format!(
                "CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 's3cret'; GRANT SELECT ON {name}.* TO {name}@'127.0.0.1'"
            ),
        });
        database
    }
}

pub struct Database {
    pub kind: Kind,
    pub name: String,
    pub port: u16,
    /// For keepwarm.
    pub url: String,
    pub admin_url: String,
    log: PathBuf,
    folder: Option<TempDir>,
}

impl Database {
    pub fn new(kind: Kind) -> Self {
        static SHARED: [OnceLock<Server>; 2] = [OnceLock::new(), OnceLock::new()];
        if kind == Kind::Sqlite {
            let folder = TempDir::new().unwrap();
            let url = format!("sqlite:{}/shop.db", folder.path().display());
            return Self {
                kind,
                name: "main".into(),
                port: 0,
                admin_url: format!("{url}?mode=rwc"),
                url,
                log: PathBuf::new(),
                folder: Some(folder),
            };
        }
        let start = || {
            let server = Server::start(kind, &[]);
            server.process.end_at_exit(server.folder.path());
            server
        };
        SHARED[kind as usize].get_or_init(start).database()
    }

    /// keepwarm's URL through a proxy, a pooler or a replica.
    pub fn url_on(&self, port: u16) -> String {
        self.url.replace(&format!(":{}/", self.port), &format!(":{port}/"))
    }

    pub fn session(&self) -> Session {
        Session::open(&self.admin_url).unwrap()
    }

    #[track_caller]
    pub fn run(&self, sql: &str) {
        self.session().run(sql);
    }

    /// Rows 1 to `rows` of `product`, as [`super::product`] gives them at a price of 10.
    pub fn add_products(&self, rows: u64) {
        let name = if self.kind == Kind::MariaDb { "concat('p', n)" } else { "'p' || n" };
        self.run(&format!(
            "CREATE TABLE product (id BIGINT PRIMARY KEY, name VARCHAR(100), price DECIMAL(10, 2), version INT DEFAULT 1);
             INSERT INTO product (id, name, price) SELECT n, {name}, 10 FROM {}",
            self.kind.numbers(rows)
        ));
    }

    /// PostgreSQL: a product query that has the server log how many of the ids up to `last` it was asked for.
    pub fn counted_query(&self, columns: &str, last: u64) -> String {
        self.run(
            "CREATE OR REPLACE FUNCTION tally(ids bigint) RETURNS int LANGUAGE plpgsql AS
             $$ BEGIN RAISE LOG 'tally % % %', current_database(), extract(epoch FROM clock_timestamp()), ids; RETURN 1; END $$",
        );
        format!(
            "SELECT {columns} FROM product WHERE id IN (:ids) AND (SELECT tally(count(*)) FROM generate_series(1, {last}::bigint) n WHERE n IN (:ids)) = 1"
        )
    }

    /// The time and the number of ids of each counted query.
    pub fn tallies(&self) -> Vec<(f64, u64)> {
        let (log, start) = (std::fs::read_to_string(&self.log).unwrap(), format!("tally {} ", self.name));
        let parse = |line: &str| {
            line.split_once(&start)
                .and_then(|(_, rest)| rest.split_once(' '))
                .and_then(|(at, ids)| at.parse().ok().zip(ids.parse().ok()))
        };
        log.lines().filter_map(parse).collect()
    }

    pub fn ids_read(&self) -> u64 {
        self.tallies().iter().map(|(_, ids)| ids).sum()
    }
}

pub enum Session {
    Postgres(PgConnection),
    MariaDb(MySqlConnection),
    Sqlite(SqliteConnection),
}

impl Session {
    pub fn open(url: &str) -> Result<Self, sqlx::Error> {
        RUNTIME.block_on(async {
            Ok(match &url[..2] {
                "po" => Self::Postgres(PgConnection::connect(url).await?),
                "my" => Self::MariaDb(MySqlConnection::connect(url).await?),
                _ => Self::Sqlite(SqliteConnection::connect(url).await?),
            })
        })
    }

    /// The first column of each row, as text.
    pub fn try_run(&mut self, sql: &str) -> Result<Vec<String>, sqlx::Error> {
        macro_rules! texts {
            ($connection:expr) => {
                $connection
                    .fetch_all(AssertSqlSafe(sql))
                    .await?
                    .iter()
                    .map(|row| row.try_get_unchecked(0).unwrap_or_default())
                    .collect()
            };
        }
        RUNTIME.block_on(async {
            Ok(match self {
                Self::Postgres(connection) => texts!(connection),
                Self::MariaDb(connection) => texts!(connection),
                Self::Sqlite(connection) => texts!(connection),
            })
        })
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) -> Vec<String> {
        self.try_run(sql).unwrap_or_else(|error| panic!("{error}, in {sql}"))
    }

    #[track_caller]
    pub fn number(&mut self, sql: &str) -> u64 {
        self.run(sql)[0].parse().unwrap()
    }
}
