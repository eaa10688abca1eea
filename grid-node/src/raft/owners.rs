//! Which replica each group's stored rows belong to. A node may lose a group and get it again, and the new replica must
//! find nothing of the old one, whenever the node crashed.

use std::collections::BTreeMap;
use std::io;

use super::{Checkpoint, Membership, log_store};
use crate::disk::{Disk, Edits, blocking, damaged, trailing_number};
use crate::layout::GroupPath;

const OWNER: u8 = b'o';

fn key(group: GroupPath) -> Vec<u8> {
    [&[OWNER][..], &group.code().to_be_bytes()].concat()
}

/// Comes before a replica writes anything else. Returns whether it is a founder that is starting for the first time.
///
/// Every founder's log begins with the same membership. Were that left to openraft's `initialize`, a founder that had
/// voted before it got there would have no members, and could never campaign if its leader were then lost.
pub async fn claim(disk: &Disk, group: GroupPath, replica: u64, founders: &[u64]) -> io::Result<bool> {
    if disk.log.get(&key(group))?.is_some() {
        return Ok(false);
    }
    let members = founders
        .contains(&replica)
        .then(|| Membership::new_with_defaults(vec![founders.iter().copied().collect()], []));
    let is_founder = members.is_some();
    let claim = move |edits: &mut Edits| {
        edits.put(key(group), replica.to_be_bytes());
        members.inspect(|members| log_store::begin(group, members, edits));
    };
    disk.log_writer.write(claim).await.map(|()| is_founder)
}

/// Erases the log, vote and checkpoint of every replica but these. None of the others may be running.
pub async fn erase_others(disk: &Disk, kept: &BTreeMap<GroupPath, u64>) -> io::Result<()> {
    let (databases, kept) = (disk.clone(), kept.clone());
    let others = blocking(move || {
        let (mut others, mut edits) = (Vec::new(), Edits::new());
        databases.log.scan(&[OWNER], &[OWNER + 1], |key, owner| {
            let code = key.last_chunk().ok_or_else(|| damaged("a stored key is too short"))?;
            let group = GroupPath::from_code(u32::from_be_bytes(*code));
            if kept.get(&group) != Some(&trailing_number(owner)?) {
                Checkpoint::new(group, databases.state.clone(), databases.bulk).erase(&mut edits);
                others.push(group);
            }
            Ok(true)
        })?;
        if !others.is_empty() {
            databases.state.write(edits)?;
        }
        Ok(others)
    });
    let others = others.await?;
    if others.is_empty() {
        return Ok(());
    }
    let erase = move |edits: &mut Edits| {
        for group in others {
            log_store::erase(group, edits);
            edits.delete(key(group));
        }
    };
    disk.log_writer.write(erase).await
}
