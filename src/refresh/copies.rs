//! Passing a key's changes on: to its copies, and to applications that listen on a channel.

use super::Keeper;
use crate::cache::{CacheError, Content, Keys, Op, PROVISIONAL_TTL};
use crate::key::Id;
use crate::time::{self, Millis, SECOND};
use crate::value::elements;

/// How often every copy is renewed, which also bounds its delay where Redis offers no tracking.
const ROUND: Millis = SECOND;
/// The application does not delete copies, so one lives no longer than a provisional value.
const LIFE: Millis = PROVISIONAL_TTL - SECOND / 5;

impl Keeper {
    pub(super) async fn announce(&self, changed: &[&Id]) {
        changed.iter().for_each(|id| self.copy_later(id));
        if let Some(channel) = self.cache.publish.as_ref().filter(|_| !changed.is_empty())
            && let Err(error) =
                self.redis.publish(channel, &Keys::render(&self.cache.key, changed.iter().copied()).all()).await
        {
            tracing::warn!(cache = self.cache.name, "changed keys were not announced: {error}");
        }
    }

    pub(super) fn copy_later(&self, id: &Id) {
        if self.cache.copies > 0 {
            self.to_copy.lock().push(id.clone());
            self.copy_wake.notify_one();
        }
    }

    /// One task writes all copies, so an older value cannot overtake a newer one.
    pub(super) async fn keep_copies(&self) {
        if self.cache.copies == 0 {
            return;
        }
        let (mut round_at, mut copied) = (0, Vec::new());
        loop {
            let _ = tokio::time::timeout(time::duration(round_at - time::now()), self.copy_wake.notified()).await;
            let mut ids = std::mem::take(&mut *self.to_copy.lock());
            if time::now() >= round_at && self.agenda().is_keeping() {
                // The last round's keys too, so that the copies of one that has gone are deleted.
                ids.append(&mut copied);
                copied = self.agenda().possibly_present(0, 1).into_iter().map(|(id, _)| id).collect();
                ids.extend_from_slice(&copied);
            }
            round_at = if time::now() >= round_at { time::now() + ROUND } else { round_at };
            ids.sort_unstable();
            ids.dedup();
            for ids in ids.chunks((self.most_keys().min(1000) / usize::from(self.cache.copies)).max(1)) {
                if let Err(error) = self.copy(ids).await {
                    tracing::debug!(cache = self.cache.name, "copies wait for the next round: {error}");
                }
            }
        }
    }

    async fn copy(&self, ids: &[Id]) -> Result<(), CacheError> {
        let count = usize::from(self.cache.copies);
        let names = |id| {
            let key = self.cache.key.render(id);
            (0..=count).map(move |copy| if copy == 0 { key.clone() } else { format!("{key}#{copy}") })
        };
        let names: Vec<String> = ids.iter().flat_map(|id| names(id)).collect();
        let keys: Vec<&str> = names.iter().map(String::as_str).collect();
        let (now, observed) = (time::now(), self.observe(&keys).await?);
        let mut ops = Vec::new();
        for (keys, observed) in keys.chunks(count + 1).zip(observed.chunks(count + 1)) {
            let Some(main) = &observed[0] else { continue };
            let until = if main.expiry.may_be_provisional(now) { main.expiry.at() } else { now + LIFE };
            for (&key, copy) in keys.iter().zip(observed).skip(1).filter_map(|(key, copy)| Some((key, copy.as_ref()?)))
            {
                let expiry = copy.expiry.lasting(until).stamp;
                let is_same = || {
                    elements::canonical(self.kind(), copy.stored().into())
                        == elements::canonical(self.kind(), main.stored().into())
                };
                ops.push((
                    key,
                    match (&main.content, &copy.content) {
                        (Content::Stored(value), Content::Absent) => Op::Fill { value: value[..].into(), expiry },
                        (Content::Stored(_), Content::Stored(_))
                            if is_same() && (until - LIFE / 3..=until + SECOND / 10).contains(&copy.expiry.at()) =>
                        {
                            continue;
                        }
                        (Content::Stored(_), Content::Stored(held)) if is_same() && copy.expiry.stamp > 0 => {
                            Op::Extend { held, from: copy.expiry.stamp, to: expiry }
                        }
                        (Content::Stored(value), Content::Stored(_)) => {
                            Op::Replace { fence: copy.fence(), value: value[..].into(), expiry }
                        }
                        (_, Content::Stored(_)) => Op::Delete { fence: copy.fence() },
                        _ => continue,
                    },
                ));
            }
        }
        self.redis.commit(&ops, self.kind()).await.map(drop)
    }
}
