//! One Redis server: a connection that is reopened when it fails, and the server's clock.

use std::time::Duration;

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, FromRedisValue, Pipeline, Value};

use super::CacheError;
use crate::time::{self, Millis, SECOND};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(3);
/// After a failure, calls fail at once for this long, so that a dead node does not stall every batch.
const REST: Millis = 100;

enum Link {
    /// Numbered, so that a late failure cannot close a newer connection.
    Open(MultiplexedConnection, u64),
    Closed {
        error: Option<CacheError>,
        until: Millis,
    },
}

pub struct Node {
    pub address: String,
    pub client: Client,
    link: tokio::sync::Mutex<Link>,
    /// The skew, and when it was measured.
    clock: Mutex<Option<(Millis, Millis)>>,
}

impl Node {
    pub fn new(client: Client) -> Self {
        let address = client.get_connection_info().addr().to_string();
        Self { address, client, link: Link::Closed { error: None, until: 0 }.into(), clock: Mutex::default() }
    }

    pub fn connection_config() -> AsyncConnectionConfig {
        AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(REPLY_TIMEOUT))
    }

    /// One reply for each command. An error reply is a value here, and an error means that the connection failed.
    pub async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>, CacheError> {
        let (mut connection, number) = self.connection().await?;
        let replies = connection.send_packed_commands(commands, 0, commands.len()).await;
        // After a failover the same name may lead to another server.
        let demoted = |reply: &Value| matches!(reply, Value::ServerError(error) if error.code() == "READONLY" || error.details().is_some_and(|text| text.contains("READONLY")));
        if replies.as_ref().is_ok_and(|replies| !replies.iter().any(demoted)) {
            return Ok(replies?);
        }
        let mut link = self.link.lock().await;
        if matches!(*link, Link::Open(_, current) if current == number) {
            *link = Link::Closed { error: None, until: 0 };
        }
        replies.map_err(|error| self.blame(error))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &mut Cmd) -> Result<T, CacheError> {
        let reply = self.send(redis::pipe().add_command(command.take())).await?.pop().unwrap_or_default();
        Ok(T::from_redis_value(reply.extract_error()?)?)
    }

    /// Redis's clock minus the steady clock.
    pub async fn skew(&self) -> Result<Millis, CacheError> {
        let (known, sent) = (*self.clock.lock(), time::now());
        if let Some((skew, _)) = known.filter(|(_, measured)| sent - measured < SECOND) {
            return Ok(skew);
        }
        let (seconds, micros): (i64, i64) = self.query(&mut redis::cmd("TIME")).await?;
        let (reading, received) = (seconds * 1000 + micros / 1000, time::now());
        // The reading was taken between the two instants. An estimate that fits in there is as good as a new one.
        let possible = reading - received - 1..=reading - sent + 1;
        let skew = known.map_or(reading - received, |(skew, _)| skew.clamp(*possible.start(), *possible.end()));
        *self.clock.lock() = Some((skew, received));
        Ok(skew)
    }

    async fn connection(&self) -> Result<(MultiplexedConnection, u64), CacheError> {
        let mut link = self.link.lock().await;
        match &*link {
            Link::Open(connection, number) => return Ok((connection.clone(), *number)),
            Link::Closed { error: Some(error), until } if time::now() < *until => return Err(error.clone()),
            Link::Closed { .. } => {}
        }
        let started = time::now();
        match self.client.get_multiplexed_async_connection_with_config(&Self::connection_config()).await {
            Ok(connection) => {
                let number = fastrand::u64(..);
                *link = Link::Open(connection.clone(), number);
                Ok((connection, number))
            }
            Err(error) => {
                let error = self.blame(error);
                *link = Link::Closed {
                    error: Some(error.clone()),
                    until: time::now() + REST + 2 * (time::now() - started),
                };
                Err(error)
            }
        }
    }

    fn blame(&self, error: redis::RedisError) -> CacheError {
        CacheError::new(format!("{}: {}", self.address, CacheError::from(error)))
    }
}
