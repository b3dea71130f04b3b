//! Which server holds a key: the one server, the master that Sentinel names, or a cluster's node.
//!
//! The redis crate's cluster and Sentinel clients are not used. The first cannot pipeline across slots and retries for
//! minutes, and the second does not follow a failover.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use futures_util::future::{select_ok, try_join_all};
use parking_lot::Mutex;
use redis::io::tcp::TcpSettings;
use redis::{Client, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo, TlsCertificates, Value};

use super::CacheError;
use super::node::Node;
use crate::config::RedisTarget;
use crate::problem::Problem;
use crate::time::{self, Millis, SECOND};

const SLOTS: usize = 16_384;
const UNSERVED: u16 = u16::MAX;
/// A demoted master can accept writes for a while, so the layout is read this often even when nothing fails.
const RECHECK: Millis = SECOND;

enum Mode {
    Single,
    Cluster,
    Sentinel { master: String },
}

pub struct Redis {
    mode: Mode,
    seeds: Vec<Arc<Node>>,
    /// How to reach a data node, but for its address.
    pattern: ConnectionInfo,
    authority: Option<Vec<u8>>,
    nodes: Mutex<HashMap<(String, u16), Arc<Node>>>,
    routes: Mutex<Option<Arc<Routes>>>,
    discovering: tokio::sync::Mutex<()>,
    doubted: AtomicBool,
    /// Held for writing while Redis's traffic is sampled, so that the sample has none of keepwarm's.
    pub(super) quiet: tokio::sync::RwLock<()>,
    /// keepwarm's own misses and hits, which INFO counts with the application's.
    pub(super) lookups: [AtomicU64; 2],
    /// Whether every master has PEXPIRETIME, and when that was asked.
    pub(super) expire_time: Mutex<Option<(bool, Millis)>>,
}

pub struct Routes {
    pub masters: Vec<Arc<Node>>,
    /// For each slot of a cluster, an index into `masters`. Otherwise empty.
    owners: Vec<u16>,
    read_at: Millis,
}

impl Routes {
    /// Each master's clock minus the steady clock.
    pub async fn skews(&self) -> Result<Vec<Millis>, CacheError> {
        try_join_all(self.masters.iter().map(|node| node.skew())).await
    }

    pub fn owner(&self, key: &str) -> Option<usize> {
        if self.owners.is_empty() {
            Some(0)
        } else {
            Some(self.owners[slot(key)]).filter(|&owner| owner != UNSERVED).map(usize::from)
        }
    }
}

fn slot(key: &str) -> usize {
    let tag = key
        .split_once('{')
        .and_then(|(_, rest)| rest.split_once('}'))
        .map(|(tag, _)| tag)
        .filter(|tag| !tag.is_empty());
    usize::from(crc16::State::<crc16::XMODEM>::calculate(tag.unwrap_or(key).as_bytes())) % SLOTS
}

impl Redis {
    /// Reads the secrets and checks the URLs. It does not connect.
    pub fn new(target: &RedisTarget) -> Result<Self, Problem> {
        let place = &target.place;
        let authority = target
            .ca_file
            .as_ref()
            .map(|path| std::fs::read(path).map_err(|error| Problem::unreadable(path, &error)))
            .transpose()?;
        let password = target.password.as_ref().map(|secret| secret.reveal()).transpose()?;
        let with_login = |info: ConnectionInfo, mut login: redis::RedisConnectionInfo| {
            if let Some(username) = &target.username {
                login = login.set_username(username);
            }
            if let Some(password) = &password {
                login = login.set_password(password);
            }
            info.set_redis_settings(login.set_protocol(redis::ProtocolVersion::RESP2).set_skip_set_lib_name())
        };
        let mut seeds = Vec::new();
        for url in &target.urls {
            let malformed = |_| {
                place.problem(
                    "url",
                    "this is not a Redis URL",
                    "Write it like \"redis://:password@host:6379/0\", with special characters percent-encoded",
                )
            };
            let info = url
                .reveal_url(place)?
                .into_connection_info()
                .map_err(malformed)?
                .set_tcp_settings(TcpSettings::default().set_nodelay(true));
            let info =
                if target.sentinel.is_some() { info } else { with_login(info.clone(), info.redis_settings().clone()) };
            let client = open(info, &authority)
                .map_err(|error| place.problem("ca_file", error, "Give a PEM file, and a rediss:// URL"))?;
            seeds.push(Arc::new(Node::new(client)));
        }
        let first = seeds[0].client.get_connection_info().clone();
        let (mode, pattern) = match &target.sentinel {
            Some((master, db)) => (
                Mode::Sentinel { master: master.clone() },
                with_login(first, redis::RedisConnectionInfo::default().set_db((*db).into())),
            ),
            None => (if target.cluster { Mode::Cluster } else { Mode::Single }, first),
        };
        let (nodes, routes, discovering, doubted, quiet, lookups, expire_time) = Default::default();
        Ok(Self { mode, seeds, pattern, authority, nodes, routes, discovering, doubted, quiet, lookups, expire_time })
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self.mode, Mode::Cluster)
    }

    pub(super) fn database(&self) -> i64 {
        self.pattern.redis_settings().db()
    }

    /// Cuts `count` keys into runs that one command may take: at most `most` keys and, by `weight`, about 128 KiB,
    /// so that none blocks Redis for long. On a cluster each run is one key, so no command crosses slots.
    pub(super) fn runs(&self, count: usize, most: usize, weight: impl Fn(usize) -> usize) -> Vec<Range<usize>> {
        let most = if self.is_cluster() { 1 } else { most };
        let (mut runs, mut start, mut bytes) = (Vec::new(), 0, 0);
        for index in 0..count {
            bytes += weight(index);
            if index + 1 - start == most || bytes >= 128 << 10 || index + 1 == count {
                runs.push(start..index + 1);
                (start, bytes) = (index + 1, 0);
            }
        }
        runs
    }

    pub(super) fn count_lookups(&self, hits: usize, misses: usize) {
        self.lookups[0].fetch_add(misses as u64, Relaxed);
        self.lookups[1].fetch_add(hits as u64, Relaxed);
    }

    /// Has the layout read again before the next use.
    pub(super) fn doubt(&self) {
        self.doubted.store(true, Relaxed);
    }

    pub(super) async fn routes(&self) -> Result<Arc<Routes>, CacheError> {
        let current = || {
            let routes = self.routes.lock().clone()?;
            let age = time::now() - routes.read_at;
            Some((age < 20 || (age < RECHECK && !self.doubted.load(Relaxed)), routes))
        };
        let _discovering = match (current(), self.discovering.try_lock()) {
            (Some((true, routes)), _) => return Ok(routes),
            (_, Ok(guard)) => guard,
            (Some((false, routes)), Err(_)) if !self.doubted.load(Relaxed) => return Ok(routes),
            (_, Err(_)) => self.discovering.lock().await,
        };
        let known = match current() {
            Some((true, routes)) => return Ok(routes),
            known => known.map(|(_, routes)| routes),
        };
        self.doubted.store(false, Relaxed);
        let (masters, owners) = match (self.discover(known.as_deref()).await, known) {
            (Ok(layout), _) => layout,
            // The sentinels may be down while the master is not.
            (Err(_), Some(known)) => (known.masters.clone(), known.owners.clone()),
            (Err(error), None) => return Err(error),
        };
        let routes = Arc::new(Routes { masters, owners, read_at: time::now() });
        *self.routes.lock() = Some(routes.clone());
        Ok(routes)
    }

    async fn discover(&self, known: Option<&Routes>) -> Result<(Vec<Arc<Node>>, Vec<u16>), CacheError> {
        // A random start, so that one server with an outdated view is not believed for ever.
        let mut informants: Vec<&Arc<Node>> = self
            .seeds
            .iter()
            .chain(known.iter().filter(|_| self.is_cluster()).flat_map(|routes| &routes.masters))
            .collect();
        fastrand::shuffle(&mut informants);
        let ask = async |(turn, informant): (usize, &Arc<Node>)| {
            time::sleep(50 * turn as Millis).await;
            match &self.mode {
                Mode::Single => Ok((self.seeds.clone(), Vec::new())),
                Mode::Cluster => self.read_slots(informant).await,
                Mode::Sentinel { master } => Ok((vec![self.find_master(informant, master).await?], Vec::new())),
            }
        };
        let mut questions = Vec::new();
        for informant in informants.into_iter().enumerate() {
            questions.push(Box::pin(ask(informant)));
        }
        Ok(select_ok(questions).await?.0)
    }

    async fn find_master(&self, sentinel: &Node, name: &str) -> Result<Arc<Node>, CacheError> {
        let address: Option<(String, u16)> =
            sentinel.query(redis::cmd("SENTINEL").arg("get-master-addr-by-name").arg(name)).await?;
        let (host, port) = address
            .ok_or_else(|| CacheError::new(format!("sentinel {} knows no master {name:?}", sentinel.address)))?;
        self.node(&host, port)
    }

    async fn read_slots(&self, informant: &Node) -> Result<(Vec<Arc<Node>>, Vec<u16>), CacheError> {
        let ranges: Vec<Vec<Value>> = informant.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let (mut masters, mut owners) = (Vec::new(), vec![UNSERVED; SLOTS]);
        for range in ranges {
            let [first, last, Value::Array(master), ..] = &range[..] else { continue };
            let [host, port, ..] = &master[..] else { continue };
            // A node that does not know its own address leaves it out.
            let host = Option::<String>::from_redis_value_ref(host)?.filter(|host| !host.is_empty());
            let own_host = informant.address.rsplit_once(':').map_or("", |(host, _)| host);
            let node = self.node(host.as_deref().unwrap_or(own_host), u16::from_redis_value_ref(port)?)?;
            let index = masters.iter().position(|known| Arc::ptr_eq(known, &node)).unwrap_or(masters.len());
            masters.extend((index == masters.len()).then_some(node));
            let slots = usize::from_redis_value_ref(first)?..=usize::from_redis_value_ref(last)?;
            owners.get_mut(slots).unwrap_or_default().fill(index as u16);
        }
        if masters.is_empty() { Err(CacheError::new("the cluster serves no slots")) } else { Ok((masters, owners)) }
    }

    pub(super) fn node(&self, host: &str, port: u16) -> Result<Arc<Node>, CacheError> {
        let mut nodes = self.nodes.lock();
        if let Some(node) = nodes.get(&(host.to_owned(), port)) {
            return Ok(node.clone());
        }
        let address = match self.pattern.addr() {
            ConnectionAddr::TcpTls { insecure, .. } => {
                ConnectionAddr::TcpTls { host: host.into(), port, insecure: *insecure, tls_params: None }
            }
            _ => ConnectionAddr::Tcp(host.into(), port),
        };
        let node = Arc::new(Node::new(open(self.pattern.clone().set_addr(address), &self.authority)?));
        nodes.insert((host.to_owned(), port), node.clone());
        Ok(node)
    }
}

fn open(info: ConnectionInfo, authority: &Option<Vec<u8>>) -> redis::RedisResult<Client> {
    match authority {
        Some(_) => Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert: authority.clone() }),
        None => Client::open(info),
    }
}

#[cfg(test)]
mod tests {
    use super::slot;

    #[test]
    fn slots_follow_the_cluster_specification() {
        assert_eq!(slot("123456789"), 0x31c3);
        assert_eq!(slot("{user1000}.following"), slot("user1000"));
        assert_eq!(slot("foo{{bar}}zap"), slot("{bar"));
        assert_ne!(slot("foo{}{bar}"), slot("bar"));
    }
}
