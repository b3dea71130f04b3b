//! The servers, the daemon and the application, and the harm that can be done to them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::history::{Invalidation, Read, Seen};
use crate::support::*;

/// Ids up to this are written all the time. Their TTL is long, so that a lasting value can be told from a provisional one.
pub const BUSY: u64 = 40;
/// The ids after those are never written, and have a short TTL. The last few have no row.
pub const QUIET: u64 = 400;
pub const MISSING: u64 = 5;
pub const RATE: u64 = 1000;
pub const BATCH: u64 = 100;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    KillDaemon,
    KillDaemonForLong,
    KillDaemonInOutage,
    FreezeDaemon,
    FreezeDaemonForLong,
    RestartDatabase,
    FreezeDatabase,
    CutDatabase,
    StallDatabase,
    FlushScripts,
    FlushRedis,
    KillClients,
    RestartRedis,
    FreezeRedis,
    CutRedis,
    StallRedis,
    Reshard,
    FailOver,
}

impl Fault {
    pub fn forces_lapses(self) -> bool {
        matches!(
            self,
            Self::KillDaemonForLong
                | Self::FreezeDaemonForLong
                | Self::FlushRedis
                | Self::RestartRedis
                | Self::FreezeRedis
                | Self::StallRedis
        )
    }

    pub fn kills_daemon(self) -> bool {
        matches!(self, Self::KillDaemon | Self::KillDaemonForLong | Self::KillDaemonInOutage)
    }
}

pub struct Rig {
    daemon: Daemon,
    pub shop: Shop,
    cluster: Option<Cluster>,
    server: Server,
    to_redis: Proxy,
    to_database: Proxy,
}

impl Rig {
    pub fn single() -> Self {
        Self::start(None)
    }

    pub fn cluster() -> Self {
        Self::start(Some(Cluster::start(1)))
    }

    fn start(cluster: Option<Cluster>) -> Self {
        let server = Server::start(Kind::Postgres, &[]);
        let shop = Shop::on(Redis::start(), server.database(), BUSY + QUIET - MISSING);
        let (to_redis, to_database) = (Proxy::to(shop.redis.port), Proxy::to(server.port));
        let redis = cluster.as_ref().map_or(format!("url = 'redis://127.0.0.1:{}'", to_redis.port), Cluster::setting);
        shop.configure(
            &redis,
            &shop.db.url_on(to_database.port),
            &format!("rate = {RATE}\nbatch = {BATCH}\ntimeout = '2s'"),
        );
        // Slow enough that commits often fall between a read and its write.
        let query = format!(
            "query = {:?}\n",
            shop.db.counted_query("id, version", BUSY + QUIET) + " AND (SELECT true FROM pg_sleep(0.02))"
        );
        shop.list("schedules/ids.txt", BUSY + 1..=BUSY + QUIET);
        shop.schedule(&format!("{query}ttl = '8s'\nnull_ttl = '8s'"), "");
        let busy = format!(
            "[cache.busy]\nsource = 'shop'\nkey = 'busy:{{id}}'\n{query}ttl = '10m'\nnull_marker = ''\n[keep.busy]\ncache = 'busy'\nrefresh = '500ms'"
        );
        shop.write("schedules/busy.toml", format!("{busy}\nids = {:?}", Vec::from_iter(1..=BUSY)));
        let rig = Self { daemon: shop.start(), shop, cluster, server, to_redis, to_database };
        eventually("the first fill", || rig.is_well(BUSY + QUIET));
        rig
    }

    fn nodes(&self) -> Vec<&Redis> {
        self.cluster.as_ref().map_or(vec![&self.shop.redis], |cluster| cluster.with_role(true))
    }

    pub fn application(&self) -> Application {
        Application { redis_port: self.nodes()[0].port, database: self.shop.db.admin_url.clone() }
    }

    pub fn is_well(&self, keys: u64) -> bool {
        let status = self.shop.json("status");
        let quiet: usize = self.nodes().iter().map(|node| node.count("product:*")).sum();
        let counted = |count: &str| {
            status["caches"].as_array().into_iter().flatten().filter_map(|cache| cache[count].as_u64()).sum::<u64>()
        };
        status["healthy"] == true
            && status["role"] == "leader"
            && counted("kept") == keys
            && counted("stale") == 0
            && counted("unconfirmed") + counted("absent") < 5
            && quiet as u64 == QUIET
    }

    pub fn footprint(&self) -> (f64, usize) {
        (self.daemon.memory("VmRSS"), self.daemon.descriptors())
    }

    pub fn faults(&self) -> Vec<Fault> {
        use Fault::*;
        let of_redis = if self.cluster.is_some() {
            vec![Reshard, FailOver, Reshard, FailOver]
        } else {
            vec![RestartRedis, FreezeRedis, CutRedis, StallRedis]
        };
        let of_daemon = [KillDaemon, KillDaemonForLong, KillDaemonInOutage, FreezeDaemon, FreezeDaemonForLong];
        [
            &of_redis[..],
            &of_daemon,
            &[RestartDatabase, FreezeDatabase, CutDatabase, StallDatabase, FlushScripts, FlushRedis, KillClients],
        ]
        .concat()
    }

    pub fn inflict(&mut self, fault: Fault, rng: &mut fastrand::Rng) {
        let (short, long) = (rng.f64() * 0.8, 3.0 + rng.f64() * 5.0);
        let on_every_master = |command: &str| self.nodes().iter().for_each(|node| node.run(command));
        let interrupt = |proxy: &Proxy, flow, seconds| (proxy.set(flow), sleep(seconds), proxy.set(Flow::FREE)).0;
        let freeze = |signal: &dyn Fn(&str), seconds| (signal("STOP"), sleep(seconds), signal("CONT")).0;
        match fault {
            Fault::KillDaemon => self.restart_daemon(0.0),
            Fault::KillDaemonForLong => self.restart_daemon(long),
            Fault::KillDaemonInOutage => {
                self.to_database.set(Flow::Cut);
                sleep(1.0);
                self.restart_daemon(0.0);
                interrupt(&self.to_database, Flow::Cut, 7.0);
            }
            Fault::FreezeDaemon => freeze(&|name| self.daemon.signal(name), short),
            Fault::FreezeDaemonForLong => freeze(&|name| self.daemon.signal(name), long),
            Fault::RestartDatabase => self.server.restart(),
            Fault::FreezeDatabase => freeze(&|name| self.server.signal_all(name), long),
            Fault::CutDatabase => interrupt(&self.to_database, Flow::Cut, long),
            Fault::StallDatabase => interrupt(&self.to_database, Flow::Stalled, long),
            Fault::FlushScripts => on_every_master("SCRIPT FLUSH"),
            Fault::FlushRedis => on_every_master("FLUSHALL"),
            Fault::KillClients => on_every_master("CLIENT KILL TYPE normal"),
            Fault::RestartRedis => self.shop.redis.restart(),
            Fault::FreezeRedis => freeze(&|name| self.shop.redis.process.signal(name), long),
            Fault::CutRedis => interrupt(&self.to_redis, Flow::Cut, short),
            Fault::StallRedis => interrupt(&self.to_redis, Flow::Stalled, long),
            Fault::Reshard => self.cluster.as_ref().unwrap().reshard(300),
            Fault::FailOver => self.cluster.as_ref().unwrap().fail_over(rng.usize(..3)),
        }
    }

    fn restart_daemon(&mut self, after: f64) {
        self.daemon.kill();
        sleep(after);
        self.daemon = self.shop.start();
    }
}

/// Its readers never fill a key, so whatever they see is keepwarm's doing.
pub struct Application {
    redis_port: u16,
    database: String,
}

impl Application {
    pub fn read(&self, seed: u64, is_done: &AtomicBool) -> Vec<Read> {
        let (mut rng, mut client, mut reads) =
            (fastrand::Rng::with_seed(seed), Client::new(self.redis_port), Vec::new());
        while !is_done.load(Relaxed) {
            let id = if rng.bool() { rng.u64(1..=BUSY) } else { rng.u64(BUSY + 1..=BUSY + QUIET) };
            let (key, began) = (format!("{}:{id}", if id <= BUSY { "busy" } else { "product" }), now());
            let script = "return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}";
            let seen =
                client.run::<(Option<String>, f64)>(&["EVAL", script, "1", &key]).map(|(value, ttl)| {
                    match value.as_deref() {
                        None => Seen::Absent,
                        Some("") => Seen::Marker,
                        Some(row) => Seen::Row {
                            version: serde_json::from_str::<serde_json::Value>(row).unwrap()["version"]
                                .as_u64()
                                .unwrap(),
                            ttl: ttl / 1000.0,
                        },
                    }
                });
            reads.extend(seen.map(|seen| Read { id, began, ended: now(), seen }));
            sleep(0.002);
        }
        reads
    }

    /// Commits, and then deletes, trying until it has.
    pub fn write(&self, seed: u64, is_done: &AtomicBool) -> Vec<Invalidation> {
        let (mut rng, mut client, mut database, mut done) =
            (fastrand::Rng::with_seed(seed), Client::new(self.redis_port), None, Vec::new());
        let mut id = 1;
        while !is_done.load(Relaxed) {
            // Often the same id again, to hit the refill that the last delete caused.
            id = if rng.bool() { id } else { rng.u64(1..=BUSY) };
            let session = database.take().or_else(|| Session::open(&self.database).ok());
            let update = format!("UPDATE product SET version = version + 1 WHERE id = {id} RETURNING version");
            if let Some((rows, session)) =
                session.and_then(|mut session| Some((session.try_run(&update).ok()?, session)))
            {
                eventually("the delete", || client.run::<u64>(&["DEL", &format!("busy:{id}")]).is_some());
                done.push(Invalidation { id, version: rows[0].parse().unwrap(), done: now() });
                database = Some(session);
            }
            sleep(rng.f64() * 0.05);
        }
        done
    }
}

/// Follows a cluster's redirections.
struct Client {
    first: u16,
    connections: HashMap<u16, redis::Connection>,
}

impl Client {
    fn new(first: u16) -> Self {
        Self { first, connections: HashMap::new() }
    }

    fn run<T: redis::FromRedisValue>(&mut self, words: &[&str]) -> Option<T> {
        let (mut port, mut is_asking) = (self.first, false);
        for _ in 0..4 {
            let open = || {
                redis::Client::open(("127.0.0.1", port)).ok()?.get_connection_with_timeout(Duration::from_secs(10)).ok()
            };
            let mut connection = self.connections.remove(&port).or_else(open)?;
            if is_asking {
                redis::cmd("ASKING").exec(&mut connection).ok()?;
            }
            let reply = redis::Cmd::new().arg(words).query(&mut connection);
            self.connections
                .extend((!reply.as_ref().is_err_and(redis::RedisError::is_io_error)).then_some((port, connection)));
            match reply {
                Ok(reply) => return Some(reply),
                Err(error) => {
                    (port, is_asking) =
                        (error.redirect_node()?.0.rsplit(':').next()?.parse().ok()?, error.code() == Some("ASK"))
                }
            }
        }
        None
    }
}
