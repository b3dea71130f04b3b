//! Joins the application's own rebuild mutex when filling an absent key.

use std::sync::atomic::Ordering::Relaxed;

use super::pass::Subject;
use super::{Failure, Keeper};
use crate::cache::{Claim, Content, Keys};
use crate::key::{Template, parts};
use crate::scheduler::{Item, Outcome, Setback};
use crate::time::{self, Millis, SECOND};

#[derive(Default)]
pub(super) struct Locks {
    names: Vec<String>,
    token: String,
    lease: Millis,
}

impl Keeper {
    /// Tries the lock of each absent key, once. Keys whose lock is taken leave the batch, so that no key waits for
    /// another. The rest are observed again, since their last holder may just have filled them.
    pub(super) async fn take_locks(
        &self,
        items: &[Item],
        keys: &Keys,
        subjects: &mut Vec<Subject>,
        outcomes: &mut [Outcome],
    ) -> Result<Locks, Failure> {
        let Some(template) = &self.cache.lock else { return Ok(Locks::default()) };
        let absent: Vec<usize> = subjects
            .extract_if(.., |subject| subject.observation.content == Content::Absent)
            .map(|subject| subject.index)
            .collect();
        // Two loads, with room to spare.
        let lease = (4 * self.load_time.load(Relaxed)).clamp(SECOND, 30 * SECOND);
        let names = absent.iter().map(|&index| self.lock_name(template, keys.get(index), &items[index].id)).collect();
        let mut locks = Locks { names, token: format!("keepwarm-{:032x}", fastrand::u128(..)), lease };
        let won = self.claim(&locks, lease, true).await;
        for (&index, _) in absent.iter().zip(&won).filter(|(_, won)| !**won) {
            outcomes[index] = Outcome::Again(Setback::Locked);
        }
        locks.names = locks.names.into_iter().zip(&won).filter(|(_, won)| **won).map(|(name, _)| name).collect();
        let locked: Vec<usize> = absent.into_iter().zip(won).filter(|(_, won)| *won).map(|(index, _)| index).collect();
        subjects.extend(self.subjects(keys, locked.into_iter(), outcomes).await?);
        Ok(locks)
    }

    /// Does `work` while renewing the locks, and then releases those that are still this pass's.
    pub(super) async fn holding<T>(&self, locks: Locks, work: impl Future<Output = T>) -> T {
        if locks.names.is_empty() {
            return work.await;
        }
        let renew = async {
            loop {
                time::sleep(locks.lease / 3).await;
                self.claim(&locks, locks.lease, false).await;
            }
        };
        let result = tokio::select! {
            result = work => result,
            never = renew => never,
        };
        self.claim(&locks, 0, false).await;
        result
    }

    /// Whether this pass holds each lock afterwards. A lock of another type, such as Redisson's, is someone else's.
    async fn claim(&self, locks: &Locks, lease: Millis, take_if_free: bool) -> Vec<bool> {
        let (names, token) = (locks.names.iter().map(String::as_str).collect::<Vec<_>>(), &locks.token);
        let holders = self.redis.claim(&names, &Claim { owner: token, value: token, lease, take_if_free }).await;
        holders
            .into_iter()
            .map(|holder| holder.is_ok_and(|holder| holder.as_deref() == Some(token.as_bytes())))
            .collect()
    }

    fn lock_name(&self, template: &Template, key: &str, id: &str) -> String {
        let mut name = String::new();
        template.expand(&mut name, |name, index| {
            let part =
                parts(id).zip(self.cache.key.names()).find(|(_, placeholder)| **placeholder == template.names()[index]);
            name.push_str(part.map_or(key, |(part, _)| part));
        });
        name
    }
}
