//! Keys that expire, some of which are reprieved at about their deadlines, in a race with the grid's sweep. At the end
//! exactly the reprieved ones must be left.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::UNIX_EPOCH;

use anyhow::Result;
use futures::future::try_join_all;
use tallygrid_client::{Batch, Client, Expiry, KeyRange};

use super::keys::{client_answer, prefix};
use super::{Actor, Load, Workload};
use crate::history::{Anomaly, Answer, Request};

const LIFETIME_MS: u64 = 300;
/// After a deadline. The grid looks five times a second.
const REPRIEVE_MS: Range<u64> = 0..250;

pub async fn run(load: &Load) -> Result<()> {
    let kept = try_join_all((0..load.clients).map(|index| work(load, index))).await?;
    let kept: BTreeSet<String> = kept.into_iter().flatten().collect();
    load.healed.cancelled().await;
    let (client, range) = (load.client(0).await?, KeyRange::prefix(prefix(Workload::Expiry)));
    loop {
        let values = client.list_values(&range).await?.1.into_iter().map(|(key, _)| key);
        let counters = client.list_counters(&range).await?.1.into_iter().map(|(key, _)| key);
        let Some(anomaly) = judge(&kept, &values.chain(counters).collect()) else { return Ok(()) };
        if anomaly.kind == LOST || load.abandon.is_cancelled() {
            load.report(anomaly);
            return Ok(());
        }
        tokio::time::sleep(load.tick).await;
    }
}

const LOST: &str = "deleted without a deadline";

fn judge(kept: &BTreeSet<String>, found: &BTreeSet<String>) -> Option<Anomaly> {
    let lost = kept.difference(found).next().map(|key| Anomaly::new(LOST, format!("`{key}` is gone"), []));
    lost.or_else(|| Some(Anomaly::new("never expired", format!("`{}` is left", found.difference(kept).next()?), [])))
}

/// Returns the keys that were reprieved.
async fn work(load: &Load, index: u32) -> Result<Vec<String>> {
    let (mut actor, client) = (Actor::new(load, Workload::Expiry, index), load.client(index).await?);
    let (mut doomed, mut kept) = (VecDeque::new(), Vec::new());
    while let Some(_step) = actor.next_step().await {
        // By the one clock that no fault moves.
        let (now, mut batch) = (UNIX_EPOCH.elapsed()?.as_millis() as u64, Batch::new());
        if let Some((_, key, is_counter)) =
            doomed.pop_front_if(|(reprieve_at, ..): &mut (u64, String, bool)| *reprieve_at <= now)
        {
            match (is_counter, actor.random.bool()) {
                (false, false) => batch.put(&key, "again"),
                (false, true) => batch.if_exists(&key, true).expire(&key, Expiry::Never),
                (true, false) => batch.delete_counter(&key).add(&key, 1),
                (true, true) => batch.if_counter_exists(&key, true).expire_counter(&key, Expiry::Never),
            };
            kept.extend(commit(&mut actor, &client, batch).await.then_some(key));
            continue;
        }
        let (key, is_counter) = (format!("{}{}", prefix(Workload::Expiry), actor.unique_number()), actor.random.bool());
        let deadline = Expiry::AtUnixMs(now + LIFETIME_MS);
        match is_counter {
            true => batch.add(&key, 1).expire_counter(&key, deadline),
            false => batch.put(&key, "first").expire(&key, deadline),
        };
        if commit(&mut actor, &client, batch).await && actor.random.u8(..4) > 0 {
            doomed.push_back((now + LIFETIME_MS + actor.random.u64(REPRIEVE_MS), key, is_counter));
        }
    }
    Ok(kept)
}

/// Whether it applied.
async fn commit(actor: &mut Actor<'_>, client: &Client, batch: Batch) -> bool {
    let invoked = actor.load.now();
    let answer = client_answer(actor.load.abandon.run_until_cancelled(client.commit(batch)).await);
    matches!(actor.record(0, invoked, Request::Bulk(1), answer).answer, Answer::Done(_))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_too_few_and_a_key_too_many_are_each_found() {
        let keys = |names: &str| names.chars().map(String::from).collect();
        let kinds = ["ab", "ac", "abc"].map(|found| judge(&keys("ab"), &keys(found)).map(|anomaly| anomaly.kind));
        assert_eq!(kinds, [None, Some(LOST), Some("never expired")]);
    }
}
