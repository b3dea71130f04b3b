//! Sends commands to their keys' nodes, one pipeline for each and all at once, and follows redirections.

use std::sync::Arc;

use futures_util::future::join_all;
use redis::{Cmd, FromRedisValue, Pipeline, RedisError, Value};

use super::node::Node;
use super::script::Script;
use super::{CacheError, Redis};
use crate::time::Millis;

/// A resend follows only a reply that says the command did not run, so none runs twice.
const ROUNDS: usize = 4;

/// A command, and the key that says where it goes.
pub type Call<'a> = (&'a str, Cmd);

pub struct Reply {
    pub value: Value,
    /// The clock of the node that answered, minus the steady clock.
    pub skew: Millis,
}

/// The commands for one node, and which call each answers. ASKING answers none.
struct Leg {
    node: Arc<Node>,
    commands: Pipeline,
    calls: Vec<Option<usize>>,
}

#[derive(Default)]
struct Legs(Vec<Leg>);

impl Legs {
    fn add(&mut self, node: &Arc<Node>, call: Option<usize>, command: Cmd) {
        let index = self.0.iter().position(|leg| Arc::ptr_eq(&leg.node, node)).unwrap_or_else(|| {
            self.0.push(Leg { node: node.clone(), commands: Pipeline::new(), calls: Vec::new() });
            self.0.len() - 1
        });
        self.0[index].commands.add_command(command);
        self.0[index].calls.push(call);
    }
}

impl Redis {
    /// One result for each call. On a cluster some can fail while the rest succeed.
    pub(super) async fn exchange(&self, calls: Vec<Call<'_>>) -> Vec<Result<Reply, CacheError>> {
        if calls.is_empty() {
            return Vec::new();
        }
        let _sampling_waits = self.quiet.read().await;
        let routes = match self.routes().await {
            Ok(routes) => routes,
            Err(error) => return calls.iter().map(|_| Err(error.clone())).collect(),
        };
        let mut results: Vec<Option<Result<Reply, CacheError>>> = calls.iter().map(|_| None).collect();
        let mut legs = Legs::default();
        for (call, (key, command)) in calls.into_iter().enumerate() {
            match routes.owner(key) {
                Some(owner) => legs.add(&routes.masters[owner], Some(call), command),
                None => self.doubt(),
            }
        }
        for _ in 0..ROUNDS {
            let sent = std::mem::take(&mut legs).0;
            let answers = join_all(sent.iter().map(Leg::send)).await;
            for (leg, answer) in sent.iter().zip(answers) {
                let (skew, values) = match answer {
                    Ok(answer) => answer,
                    Err(error) => {
                        self.doubt();
                        leg.calls.iter().flatten().for_each(|&call| results[call] = Some(Err(error.clone())));
                        continue;
                    }
                };
                let mut taught: Vec<Vec<u8>> = Vec::new();
                for (position, (value, command)) in values.into_iter().zip(leg.commands.cmd_iter()).enumerate() {
                    let Some(call) = leg.calls[position] else { continue };
                    let Value::ServerError(error) = value else {
                        results[call] = Some(Ok(Reply { value, skew }));
                        continue;
                    };
                    let error = RedisError::from(error);
                    let was_asking = position > 0 && leg.calls[position - 1].is_none();
                    if let Some((node, asking, command)) =
                        self.resend(&error, &leg.node, was_asking, command, &mut taught)
                    {
                        if asking {
                            legs.add(&node, None, redis::cmd("ASKING"));
                        }
                        legs.add(&node, Some(call), command);
                    } else {
                        results[call] = Some(Err(error.into()));
                    }
                }
            }
        }
        results
            .into_iter()
            .map(|result| result.unwrap_or_else(|| Err(CacheError::new("no node of the cluster serves a key's slot"))))
            .collect()
    }

    /// Where and how a refused command should go next. `taught` holds the scripts already spelled out to `node`.
    fn resend(
        &self,
        error: &RedisError,
        node: &Arc<Node>,
        was_asking: bool,
        command: &Cmd,
        taught: &mut Vec<Vec<u8>>,
    ) -> Option<(Arc<Node>, bool, Cmd)> {
        match error.code()? {
            "NOSCRIPT" => {
                let redis::Arg::Simple(sha) = command.args_iter().nth(1)? else { return None };
                let is_taught = taught.iter().any(|known| known == sha);
                taught.extend((!is_taught).then(|| sha.to_vec()));
                Some((node.clone(), was_asking, if is_taught { command.clone() } else { Script::spell_out(command)? }))
            }
            code @ ("MOVED" | "ASK") if self.is_cluster() => {
                self.doubt();
                let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
                let host = if host.is_empty() { node.address.rsplit_once(':')?.0 } else { host };
                Some((self.node(host, port.parse().ok()?).ok()?, code == "ASK", command.clone()))
            }
            _ => {
                self.doubt();
                None
            }
        }
    }

    /// One command about one key.
    pub(super) async fn query<T: FromRedisValue>(&self, key: &str, command: &mut Cmd) -> Result<T, CacheError> {
        let reply = self.exchange(vec![(key, command.take())]).await.remove(0)?;
        Ok(T::from_redis_value(reply.value)?)
    }

    /// A command for each key, all of which must succeed.
    pub(super) async fn query_each<T: FromRedisValue>(&self, calls: Vec<Call<'_>>) -> Result<Vec<T>, CacheError> {
        self.exchange(calls).await.into_iter().map(|reply| Ok(T::from_redis_value(reply?.value)?)).collect()
    }
}

impl Leg {
    async fn send(&self) -> Result<(Millis, Vec<Value>), CacheError> {
        Ok((self.node.skew().await?, self.node.send(&self.commands).await?))
    }
}
