//! Between openraft's types and our messages.

use bytes::Bytes;
use openraft::raft::{AppendEntriesRequest, AppendError, AppendResult, ConflictHint, VoteRequest, VoteResponse};
use openraft::vote::leader_id_adv::LeaderId;
use openraft::{EntryPayload, StoredMembership};

use super::{Command, Entry, LogId, Membership, Meta, Types, Vote};
use crate::wire::{self, entry::Payload};

/// A received command below this size is copied, since a slice would keep the whole receive buffer alive.
const COPIED_BYTES: usize = 64 << 10;

impl From<LogId> for wire::LogId {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<wire::LogId> for LogId {
    fn from(id: wire::LogId) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

impl From<Vote> for wire::Vote {
    fn from(vote: Vote) -> Self {
        Self { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<wire::Vote> for Vote {
    fn from(vote: wire::Vote) -> Self {
        Self { leader_id: LeaderId { term: vote.term, node_id: vote.leader }, committed: vote.committed }
    }
}

impl From<&Membership> for wire::Membership {
    fn from(membership: &Membership) -> Self {
        let configs = membership.get_joint_config().iter();
        Self {
            configs: configs.map(|ids| wire::membership::Voters { ids: ids.iter().copied().collect() }).collect(),
            nodes: membership.nodes().map(|(id, _)| *id).collect(),
        }
    }
}

impl From<wire::Membership> for Membership {
    fn from(membership: wire::Membership) -> Self {
        let configs = membership.configs.into_iter().map(|voters| voters.ids.into_iter().collect());
        Self::new_with_defaults(configs.collect(), membership.nodes)
    }
}

impl From<&Entry> for wire::Entry {
    fn from(entry: &Entry) -> Self {
        let payload = match &entry.payload {
            EntryPayload::Blank => None,
            EntryPayload::Normal(Command(bytes)) => Some(Payload::Command(bytes.clone())),
            EntryPayload::Membership(membership) => Some(Payload::Membership(membership.into())),
        };
        Self { id: Some(entry.log_id.into()), payload }
    }
}

impl From<wire::Entry> for Entry {
    fn from(entry: wire::Entry) -> Self {
        let payload = match entry.payload {
            None => EntryPayload::Blank,
            Some(Payload::Command(bytes)) => EntryPayload::Normal(Command::received(bytes)),
            Some(Payload::Membership(membership)) => EntryPayload::Membership(membership.into()),
        };
        Self { log_id: entry.id.unwrap_or_default().into(), payload }
    }
}

impl Command {
    pub fn received(bytes: Bytes) -> Self {
        Self(if bytes.len() < COPIED_BYTES && !bytes.is_unique() { Bytes::copy_from_slice(&bytes) } else { bytes })
    }
}

impl From<&Meta> for wire::CheckpointMeta {
    fn from(meta: &Meta) -> Self {
        Self {
            applied: meta.last_log_id.map(Into::into),
            membership_id: meta.last_membership.log_id().map(Into::into),
            membership: Some(meta.last_membership.membership().into()),
        }
    }
}

impl From<wire::CheckpointMeta> for Meta {
    fn from(meta: wire::CheckpointMeta) -> Self {
        let membership = meta.membership.unwrap_or_default().into();
        Self {
            last_log_id: meta.applied.map(Into::into),
            last_membership: StoredMembership::new(meta.membership_id.map(Into::into), membership),
        }
    }
}

impl From<AppendEntriesRequest<Types>> for wire::AppendEntries {
    fn from(request: AppendEntriesRequest<Types>) -> Self {
        Self {
            vote: Some(request.vote.into()),
            previous: request.prev_log_id.map(Into::into),
            entries: request.entries.iter().map(Into::into).collect(),
            committed: request.leader_commit.map(Into::into),
        }
    }
}

impl From<wire::AppendEntries> for AppendEntriesRequest<Types> {
    fn from(request: wire::AppendEntries) -> Self {
        Self {
            vote: request.vote.unwrap_or_default().into(),
            prev_log_id: request.previous.map(Into::into),
            entries: request.entries.into_iter().map(Into::into).collect(),
            leader_commit: request.committed.map(Into::into),
        }
    }
}

impl From<AppendResult<Types>> for wire::Appended {
    fn from(result: AppendResult<Types>) -> Self {
        match result {
            Ok(matched) => Self { matched: matched.map(Into::into), ..Self::default() },
            Err(AppendError::HigherVote(vote)) => Self { higher_vote: Some(vote.into()), ..Self::default() },
            Err(AppendError::Conflict { log_id, hint }) => {
                let hint = hint
                    .map(|hint| wire::appended::Hint { log_ids: hint.log_ids.into_iter().map(Into::into).collect() });
                Self { conflict: Some(log_id.into()), hint, ..Self::default() }
            }
        }
    }
}

impl From<wire::Appended> for AppendResult<Types> {
    fn from(appended: wire::Appended) -> Self {
        if let Some(vote) = appended.higher_vote {
            return Err(AppendError::HigherVote(vote.into()));
        }
        if let Some(log_id) = appended.conflict {
            let hint = appended.hint.map(|hint| ConflictHint::new(hint.log_ids.into_iter().map(Into::into).collect()));
            return Err(AppendError::Conflict { log_id: log_id.into(), hint });
        }
        Ok(appended.matched.map(Into::into))
    }
}

impl From<VoteRequest<Types>> for wire::RequestVote {
    fn from(request: VoteRequest<Types>) -> Self {
        Self {
            vote: Some(request.vote.into()),
            last: request.last_log_id.map(Into::into),
            transfer_from: request.leadership_transfer_from.map(Into::into),
            pre_vote: false,
        }
    }
}

impl From<wire::RequestVote> for VoteRequest<Types> {
    fn from(request: wire::RequestVote) -> Self {
        Self {
            vote: request.vote.unwrap_or_default().into(),
            last_log_id: request.last.map(Into::into),
            leadership_transfer_from: request.transfer_from.map(Into::into),
        }
    }
}

impl From<VoteResponse<Types>> for wire::Voted {
    fn from(response: VoteResponse<Types>) -> Self {
        Self {
            vote: Some(response.vote.into()),
            last: response.last_log_id.map(Into::into),
            granted: response.vote_granted,
        }
    }
}

impl From<wire::Voted> for VoteResponse<Types> {
    fn from(voted: wire::Voted) -> Self {
        Self {
            vote: voted.vote.unwrap_or_default().into(),
            last_log_id: voted.last.map(Into::into),
            vote_granted: voted.granted,
        }
    }
}
