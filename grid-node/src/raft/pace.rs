use std::cmp::Reverse;
use std::collections::BTreeSet;

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Tells which followers a commit is waiting for.
///
/// Only the fastest majority matters, so the others are fed in fewer, larger messages, which saves the leader and them
/// most of the work per entry. One that gets ahead, as it does when a fast one dies, becomes a fast one.
#[derive(Default)]
pub struct Pace {
    /// Each follower's id and the entries that it has acknowledged: furthest first, and among equals, earliest first.
    ranking: Mutex<Vec<(u64, u64)>>,
    overtaken: Notify,
    /// Followers whose appends must break off, since openraft purges nothing that it is still sending.
    abandoned: Mutex<BTreeSet<u64>>,
}

impl Pace {
    /// Names the voters other than this node.
    pub fn set_followers(&self, ids: impl Iterator<Item = u64>) {
        let followers = &mut *self.ranking.lock();
        let ids: Vec<u64> = ids.collect();
        if ids.len() != followers.len() || followers.iter().any(|(id, _)| !ids.contains(id)) {
            *followers = ids.into_iter().map(|id| (id, 0)).collect();
        }
    }

    pub fn acknowledged(&self, follower: u64, entries: u64) {
        let followers = &mut *self.ranking.lock();
        if let Some(place) = followers.iter().position(|(id, _)| *id == follower) {
            followers[place].1 = entries;
            followers.sort_by_key(|(_, acknowledged)| Reverse(*acknowledged));
            if followers[place].0 != follower {
                self.overtaken.notify_waiters();
            }
        }
    }

    pub fn abandon(&self, follower: u64) {
        self.abandoned.lock().insert(follower);
    }

    /// True once after each call of `abandon`.
    pub fn was_abandoned(&self, follower: u64) -> bool {
        self.abandoned.lock().remove(&follower)
    }

    /// A follower that rests must wake for this. It begins its rest before its last message is answered, so that answer
    /// may put it ahead, and then no follower would be fed.
    pub async fn until_needed(&self, follower: u64) {
        loop {
            let overtaken = self.overtaken.notified();
            if self.is_needed(follower) {
                return;
            }
            overtaken.await;
        }
    }

    fn is_needed(&self, follower: u64) -> bool {
        let followers = self.ranking.lock();
        followers.iter().take(followers.len().div_ceil(2)).any(|(id, _)| *id == follower)
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_follower_is_needed_once_it_overtakes() {
        let pace = Pace::default();
        pace.set_followers([2, 3].into_iter());
        pace.acknowledged(2, 5);
        pace.acknowledged(3, 5);
        assert_eq!([2, 3].map(|id| pace.is_needed(id)), [true, false]);
        let mut resting = Box::pin(pace.until_needed(3));
        assert!((&mut resting).now_or_never().is_none());
        pace.acknowledged(3, 6);
        assert!(resting.now_or_never().is_some());
        assert_eq!([2, 3].map(|id| pace.is_needed(id)), [false, true]);
    }
}
