//! Keys that one owner holds for a while: the leader's lease, and the application's rebuild mutexes.

use super::script::LEASE;
use super::{CacheError, Redis};
use crate::time::Millis;

pub struct Claim<'a> {
    /// A key is this owner's while its value starts with this.
    pub owner: &'a str,
    pub value: &'a str,
    /// Zero releases the key.
    pub lease: Millis,
    pub take_if_free: bool,
}

impl Redis {
    /// Takes, renews or releases each key, never touching another owner's. Returns each key's value afterwards.
    pub async fn claim(&self, keys: &[&str], claim: &Claim<'_>) -> Vec<Result<Option<Vec<u8>>, CacheError>> {
        let Claim { owner, value, lease, take_if_free } = claim;
        let calls = keys
            .iter()
            .map(|&key| (key, LEASE.command(&[key]).arg(owner).arg(value).arg(lease).arg(take_if_free).take()));
        if *take_if_free {
            self.count_lookups(keys.len(), 0)
        } else {
            self.count_lookups(0, keys.len())
        }
        let held = |reply: super::exchange::Reply| {
            if let redis::Value::BulkString(value) = reply.value { Some(value) } else { None }
        };
        self.exchange(calls.collect()).await.into_iter().map(|reply| reply.map(held)).collect()
    }
}
