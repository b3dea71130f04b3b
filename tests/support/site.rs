//! An operator's folder, and the real binary run in it.

use std::ops::{Deref, DerefMut};
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use super::{Database, Kind, Process, Redis, Response, eventually, free_port, request};

pub struct Site {
    pub folder: TempDir,
    /// For `[http]`, where a test sets that.
    pub port: u16,
}

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// `KEEPWARM_BINARY` names another build to test, such as an installed one.
fn binary() -> PathBuf {
    std::env::var_os("KEEPWARM_BINARY").map_or(env!("CARGO_BIN_EXE_keepwarm").into(), PathBuf::from)
}

impl Site {
    pub fn empty() -> Self {
        Self { folder: TempDir::new().unwrap(), port: free_port() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn list(&self, name: &str, ids: impl IntoIterator<Item = u64>) {
        self.write(name, ids.into_iter().map(|id| format!("{id}\n")).collect::<String>());
    }

    /// `more` goes on in the source's table, and `HTTP` in it stands for an `[http]` table.
    pub fn configure(&self, redis: &str, source_url: &str, more: &str) {
        let more = more.replace("HTTP", &format!("[http]\nlisten = \"127.0.0.1:{}\"", self.port));
        self.write("keepwarm.toml", format!("[redis]\n{redis}\n\n[source.shop]\nurl = {source_url:?}\n{more}\n"));
    }

    /// Writes the cache `product` and the rule `all`, with these settings over the usual ones.
    pub fn schedule(&self, cache: &str, keep: &str) {
        let over = |usual: &str, own: &str| {
            let (mut table, own) = (usual.parse::<toml::Table>().unwrap(), own.parse::<toml::Table>().unwrap());
            table.retain(|name, _| {
                name != "whitelist" || !["ids", "ids_query", "hot"].iter().any(|list| own.contains_key(*list))
            });
            table.extend(own);
            table
                .iter()
                .filter(|(_, value)| value.as_str() != Some("UNSET"))
                .map(|(name, value)| format!("{name} = {value}\n"))
                .collect::<String>()
        };
        let usual = "source = 'shop'\nkey = 'product:{id}'\nquery = 'SELECT id, name, price FROM product WHERE id IN (:ids)'\nttl = '10m'\nnull_marker = ''";
        let (cache, keep) = (over(usual, cache), over("cache = 'product'\nwhitelist = 'ids.txt'", keep));
        self.write("schedules/shop.toml", format!("[cache.product]\n{cache}\n[keep.all]\n{keep}"));
    }

    pub fn binary_folder() -> PathBuf {
        binary().parent().unwrap().to_owned()
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(binary());
        command.current_dir(&self.folder);
        command
    }

    /// The arguments are separated by spaces.
    pub fn run(&self, arguments: &str) -> Outcome {
        Outcome::of(self.command().args(arguments.split(' ')))
    }

    /// Runs a command that must exit with `code`, and returns all that it printed.
    #[track_caller]
    pub fn exits(&self, code: i32, arguments: &str) -> String {
        let Outcome { code: actual, stdout, stderr } = self.run(arguments);
        assert_eq!(actual, Some(code), "keepwarm {arguments}\n{stdout}{stderr}");
        stdout + &stderr
    }

    #[track_caller]
    pub fn ok(&self, arguments: &str) -> String {
        self.exits(0, arguments)
    }

    pub fn json(&self, arguments: &str) -> Value {
        serde_json::from_str(&self.run(&format!("--json {arguments}")).stdout).unwrap()
    }

    pub fn status(&self) -> String {
        self.run("status").stdout
    }

    #[track_caller]
    pub fn await_status(&self, text: &str) {
        eventually(&format!("status says {text:?}"), || self.status().contains(text));
    }

    /// Waits until the first cache has confirmed so many keys, and keeps no others.
    #[track_caller]
    pub fn await_warm(&self, keys: u64) {
        eventually(&format!("{keys} keys are warm"), || {
            let cache = &self.json("status")["caches"][0];
            cache["kept"] == keys
                && ["absent", "unconfirmed", "failed", "foreign"].iter().all(|count| cache[count] == 0)
        });
    }

    pub fn spawn(&self, command: &mut Command) -> Daemon {
        Daemon(Process::start(command.arg("run"), &self.path("log"), "KILL"))
    }

    /// Starts the daemon, and waits until it answers.
    #[track_caller]
    pub fn start(&self) -> Daemon {
        let mut daemon = self.spawn(&mut self.command());
        eventually("the daemon answers", || {
            assert!(!daemon.has_ended(), "the daemon ended");
            !self.status().is_empty()
        });
        daemon
    }

    pub fn get(&self, path: &str) -> Response {
        request(self.port, &format!("GET {path}"), &[], b"")
    }

    pub fn post_stats(&self, lines: &str) {
        assert_eq!(request(self.port, "POST /v1/stats", &[], lines.as_bytes()).status, 200);
    }

    /// The first sample whose name and labels start with `keepwarm_` and then `name`.
    #[track_caller]
    pub fn metric(&self, name: &str) -> f64 {
        let metrics = self.get("/metrics").body;
        let line = metrics.lines().find(|line| line.starts_with(&format!("keepwarm_{name}")));
        line.unwrap_or_else(|| panic!("no {name} in\n{metrics}")).rsplit(' ').next().unwrap().parse().unwrap()
    }
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        Self {
            code: output.status.code(),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

/// Its log is shown if the test fails.
pub struct Daemon(Process);

impl Daemon {
    pub fn stop(&mut self) {
        self.signal("TERM");
        assert_eq!(self.wait(), Some(0));
    }
}

impl Deref for Daemon {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.0
    }
}

impl DerefMut for Daemon {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.0
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("--- the daemon's log\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]);
        }
    }
}

/// A Redis, a table of products, and a site that lists them all.
pub struct Shop {
    pub redis: Redis,
    pub db: Database,
    pub site: Site,
}

impl Shop {
    pub fn new(kind: Kind, rows: u64) -> Self {
        Self::on(Redis::start(), Database::new(kind), rows)
    }

    pub fn on(redis: Redis, db: Database, rows: u64) -> Self {
        let shop = Self { redis, db, site: Site::empty() };
        shop.db.add_products(rows);
        shop.list("schedules/ids.txt", 1..=rows);
        shop.settings("");
        shop.schedule("", "");
        shop
    }

    pub fn settings(&self, more: &str) {
        self.configure(&format!("url = {:?}", self.redis.url()), &self.db.url, more);
    }

    /// Starts the daemon, and waits until it keeps so many keys.
    #[track_caller]
    pub fn start_warm(&self, keys: u64) -> Daemon {
        let daemon = self.start();
        self.await_warm(keys);
        daemon
    }

    #[track_caller]
    pub fn await_price(&self, id: u64, price: u64) {
        eventually(&format!("product {id} costs {price}"), || {
            self.redis.get(&format!("product:{id}")) == product(id, price)
        });
    }
}

impl Deref for Shop {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

/// What `product:ID` holds.
pub fn product(id: u64, price: u64) -> Option<String> {
    Some(format!(r#"{{"id":{id},"name":"p{id}","price":{price}.00}}"#))
}
