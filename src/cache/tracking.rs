//! Client tracking: Redis says at once when a key under some prefix is written, deleted, expired or evicted.

use std::convert::Infallible;
use std::sync::Arc;

use redis::{Client, ProtocolVersion, PushInfo, PushKind, Value};
use tokio::sync::Notify;

use super::node::Node;
use super::{CacheError, Redis};
use crate::time::{self, SECOND};

pub enum Notice<'a> {
    /// From any database, and keepwarm's own writes too.
    Changed(Vec<&'a str>),
    /// Anything may have happened: a flush, or a time without tracking.
    Everything,
}

impl Redis {
    /// Tracks on every master, until a connection fails or the masters change.
    pub async fn track(
        &self,
        prefixes: &[&str],
        notice: impl Fn(Notice) + Send + Sync + 'static,
    ) -> Result<Infallible, CacheError> {
        // Redis refuses prefixes that overlap.
        let mut prefixes = prefixes.to_vec();
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, shorter| longer.starts_with(*shorter));
        let mut enable = redis::cmd("CLIENT").arg(&["TRACKING", "ON", "BCAST"]).take();
        for prefix in prefixes {
            enable.arg("PREFIX").arg(prefix);
        }

        let (routes, notice, lost) = (self.routes().await?, Arc::new(notice), Arc::new(Notify::new()));
        let mut connections = Vec::new();
        for node in &routes.masters {
            let (notice, lost) = (notice.clone(), lost.clone());
            let receive = move |push: PushInfo| {
                match (push.kind, push.data.first()) {
                    (PushKind::Invalidate, Some(Value::Array(keys))) => {
                        notice(Notice::Changed(keys.iter().filter_map(name).collect()))
                    }
                    (PushKind::Invalidate, _) => notice(Notice::Everything),
                    (PushKind::Disconnection, _) => lost.notify_one(),
                    _ => {}
                }
                Ok::<(), Infallible>(())
            };
            let info = node.client.get_connection_info();
            let client = Client::open(
                info.clone().set_redis_settings(info.redis_settings().clone().set_protocol(ProtocolVersion::RESP3)),
            )?;
            let mut connection = client
                .get_multiplexed_async_connection_with_config(&Node::connection_config().set_push_sender(receive))
                .await?;
            enable.exec_async(&mut connection).await?;
            connections.push(connection);
        }
        notice(Notice::Everything);
        loop {
            tokio::select! {
                () = lost.notified() => return Err(CacheError::new("the tracking connection closed")),
                () = time::sleep(SECOND / 2) => {}
            }
            for connection in &mut connections {
                redis::cmd("PING").exec_async(connection).await?;
            }
            let current = self.routes().await?;
            if current.masters.len() != routes.masters.len()
                || !current.masters.iter().all(|node| routes.masters.iter().any(|known| Arc::ptr_eq(known, node)))
            {
                return Err(CacheError::new("the masters changed"));
            }
        }
    }
}

fn name(key: &Value) -> Option<&str> {
    if let Value::BulkString(bytes) = key { str::from_utf8(bytes).ok() } else { None }
}
