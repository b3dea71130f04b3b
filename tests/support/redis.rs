//! A private Redis server or cluster. `REDIS_SERVER` names the program.

use std::process::Command;

use parking_lot::Mutex;
use redis::{Connection, FromRedisValue, RedisResult, ToRedisArgs};
use tempfile::TempDir;

use super::{Process, eventually, free_port, output_of, server_command};

pub struct Redis {
    pub port: u16,
    pub process: Process,
    pub folder: TempDir,
    connection: Mutex<Option<Connection>>,
    is_sentinel: bool,
}

impl Redis {
    pub fn program() -> String {
        std::env::var("REDIS_SERVER").unwrap_or_else(|_| "redis-server".into())
    }

    pub fn start() -> Self {
        Self::with("")
    }

    /// `config` is lines of redis.conf.
    pub fn with(config: &str) -> Self {
        let (port, folder, is_sentinel) = (free_port(), TempDir::new().unwrap(), config.starts_with("sentinel"));
        let quick = if is_sentinel { "" } else { "save \"\"\nrepl-diskless-sync-delay 0\n" };
        std::fs::write(folder.path().join("redis.conf"), format!("port {port}\nbind 127.0.0.1\n{quick}{config}\n"))
            .unwrap();
        let mut redis = Self {
            port,
            process: Self::spawn(&folder, is_sentinel),
            folder,
            connection: Mutex::default(),
            is_sentinel,
        };
        redis.await_answer();
        redis
    }

    fn spawn(folder: &TempDir, is_sentinel: bool) -> Process {
        let mut command = server_command(Self::program());
        command.arg(folder.path().join("redis.conf")).args(is_sentinel.then_some("--sentinel")).current_dir(folder);
        Process::start(&mut command, &folder.path().join("log"), "KILL")
    }

    fn await_answer(&mut self) {
        eventually("Redis answers", || {
            assert!(!self.process.has_ended(), "Redis did not start:\n{}", self.process.log());
            self.try_run::<String>(&["PING"]).is_ok()
        });
    }

    /// It comes back empty.
    pub fn restart(&mut self) {
        self.process.kill();
        let _ = std::fs::remove_file(self.folder.path().join("dump.rdb"));
        self.process = Self::spawn(&self.folder, self.is_sentinel);
        self.await_answer();
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn try_run<T: FromRedisValue>(&self, words: impl ToRedisArgs) -> RedisResult<T> {
        let mut slot = self.connection.lock();
        let mut connection = slot.take().map_or_else(|| redis::Client::open(self.url())?.get_connection(), Ok)?;
        let reply = redis::Cmd::new().arg(words).query(&mut connection);
        *slot = (!reply.as_ref().is_err_and(redis::RedisError::is_io_error)).then_some(connection);
        reply
    }

    /// Runs a command whose words are separated by spaces.
    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(command.split(' ').collect::<Vec<_>>()).unwrap()
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.ask::<redis::Value>(command);
    }

    #[track_caller]
    pub fn get(&self, key: &str) -> Option<String> {
        self.try_run(("GET", key)).unwrap()
    }

    pub fn set(&self, key: &str, value: impl AsRef<[u8]>, seconds: u32) {
        self.try_run::<()>(("SET", key, value.as_ref(), "EX", seconds)).unwrap();
    }

    /// In seconds: negative for a key that is persistent or absent.
    pub fn ttl(&self, key: &str) -> f64 {
        self.try_run::<f64>(("PTTL", key)).unwrap() / 1000.0
    }

    /// The values of `product:ID`.
    pub fn products(&self, ids: impl IntoIterator<Item = u64>) -> Vec<Option<String>> {
        self.try_run(("MGET", ids.into_iter().map(|id| format!("product:{id}")).collect::<Vec<_>>())).unwrap()
    }

    pub fn holds(&self, ids: impl IntoIterator<Item = u64>) -> bool {
        self.products(ids).iter().all(Option::is_some)
    }

    /// How many keys match a pattern.
    pub fn count(&self, pattern: &str) -> usize {
        self.ask::<Vec<Vec<u8>>>(&format!("KEYS {pattern}")).len()
    }

    /// A number from INFO, such as `evicted_keys` or, for how often a command ran, `cmdstat_set`.
    pub fn stat(&self, name: &str) -> u64 {
        let info: String = self.ask("INFO all");
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.map_or(0, |value| value.trim_start_matches("calls=").split(',').next().unwrap().parse().unwrap())
    }

    /// Whether the server knows a command.
    pub fn knows(&self, command: &str) -> bool {
        self.ask::<Vec<redis::Value>>(&format!("COMMAND INFO {command}")) != [redis::Value::Nil]
    }
}

pub struct Cluster {
    pub nodes: Vec<Redis>,
}

impl Cluster {
    /// Three masters, each with so many replicas.
    pub fn start(replicas: usize) -> Self {
        let config = "cluster-enabled yes\ncluster-node-timeout 2000\ncluster-allow-replica-migration no\ncluster-replica-validity-factor 0\nrepl-ping-replica-period 1";
        let cluster = Self { nodes: (0..3 * (1 + replicas)).map(|_| Redis::with(config)).collect() };
        let addresses = cluster.nodes.iter().map(|node| format!("127.0.0.1:{}", node.port));
        output_of(Command::new("redis-cli").args(["--cluster", "create"]).args(addresses).args([
            "--cluster-yes",
            "--cluster-replicas",
            &replicas.to_string(),
        ]));
        cluster.await_health();
        cluster
    }

    pub fn await_health(&self) {
        let is_well = |node: &Redis| {
            node.ask::<String>("CLUSTER INFO").contains("cluster_state:ok")
                && !node.ask::<String>("INFO replication").contains("link_status:down")
        };
        eventually("the cluster is well", || self.nodes.iter().all(is_well));
    }

    /// The `[redis]` setting.
    pub fn setting(&self) -> String {
        format!("cluster = {:?}", self.nodes.iter().take(3).map(Redis::url).collect::<Vec<_>>())
    }

    /// The nodes that answer, and are masters or else replicas.
    pub fn with_role(&self, is_master: bool) -> Vec<&Redis> {
        self.nodes
            .iter()
            .filter(|node| {
                node.try_run::<String>(&["INFO", "replication"])
                    .is_ok_and(|info| info.contains("role:master") == is_master)
            })
            .collect()
    }

    pub fn count(&self, pattern: &str) -> usize {
        self.with_role(true).iter().map(|node| node.count(pattern)).sum()
    }

    /// Runs a command about one key on whichever node takes it.
    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> Option<T> {
        self.nodes.iter().find_map(|node| node.try_run(words).ok())
    }

    /// Moves slots from the master with the most keys to the one with the fewest.
    pub fn reshard(&self, slots: u32) {
        let mut masters = self.with_role(true);
        masters.sort_by_key(|node| node.ask::<u64>("DBSIZE"));
        let [to, from] = [masters[0], masters[masters.len() - 1]].map(|node| node.ask::<String>("CLUSTER MYID"));
        let (address, slots) = (format!("127.0.0.1:{}", masters[0].port), slots.to_string());
        eventually("the nodes agree on the slots", || {
            Command::new("redis-cli").args(["--cluster", "check", &address]).output().unwrap().status.success()
        });
        output_of(Command::new("redis-cli").args([
            "--cluster",
            "reshard",
            &address,
            "--cluster-from",
            &from,
            "--cluster-to",
            &to,
            "--cluster-slots",
            &slots,
            "--cluster-yes",
        ]));
    }

    /// Has a replica take over from its master in step with it, so that no write is lost.
    pub fn fail_over(&self, pick: usize) {
        let replicas = self.with_role(false);
        let replica = replicas[pick % replicas.len()];
        replica.run("CLUSTER FAILOVER");
        eventually("the replica takes over", || {
            replica.ask::<String>("INFO replication").contains("role:master") && self.with_role(true).len() == 3
        });
        self.await_health();
    }
}
