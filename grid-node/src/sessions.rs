//! The outcomes of recent requests, which make a request that is sent again apply once.
//!
//! An id is either remembered, or new, or under its session's floor. One under the floor, or of a session that is not
//! known, may have run, so it is never run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use prost::Message;
use tallygrid_proto::planted::planted;
use xxhash_rust::xxh3::xxh3_64;

use crate::disk::{decode, trailing_number};
use crate::raft::Changes;
use crate::verdict::{Verdict, mix};
use crate::wire::{SessionHead, SessionPage};

/// Outcomes are kept, saved and forgotten in pages of this many sequence numbers.
const PAGE_SLOTS: u64 = 256;
const PAGES_PER_SESSION: usize = 256;
/// About four million outcomes, in 64 MiB. Past it, or past `SESSIONS`, the quarter that was used longest ago goes.
const PAGES: usize = 16_384;
const SESSIONS: usize = 65_536;

/// The first byte of its rows in a checkpoint.
pub const ROW: u8 = b's';

#[derive(Default)]
pub struct Sessions {
    sessions: BTreeMap<u64, Session>,
    pages: usize,
    /// Counts uses, to tell which was longest ago.
    clock: u64,
    saved_clock: u64,
    /// Sessions, and pages of sessions, that have gone since the last checkpoint.
    forgotten: BTreeSet<(u64, Option<u64>)>,
}

#[derive(Default)]
struct Session {
    head: SessionHead,
    pages: BTreeMap<u64, SessionPage>,
}

/// A request's id, and a hash of what it asks.
#[derive(Clone, Copy)]
pub struct RequestId {
    pub session: u64,
    pub sequence: u64,
    pub fingerprint: u64,
}

/// An id for a new session. It is random, so that one that was forgotten, or that another cluster gave, stays unknown.
pub fn fresh_id() -> u64 {
    fastrand::u64(1..1 << 63)
}

impl Sessions {
    pub fn open(&mut self, session: u64) {
        self.clock += 1;
        self.sessions.entry(session).or_default().head.last_used = self.clock;
        if self.sessions.len() > SESSIONS {
            self.forget_idle_sessions();
        }
    }

    /// The recorded verdict of a known request, or else that of `run`, which is then recorded.
    pub fn once(&mut self, id: RequestId, run: impl FnOnce() -> Verdict) -> Verdict {
        if id.session == 0 || id.sequence == 0 {
            return Verdict::NoId;
        }
        let Some(session) = self.sessions.get_mut(&id.session).filter(|session| id.sequence > session.head.floor)
        else {
            return Verdict::Expired;
        };
        let (number, slot) = (id.sequence / PAGE_SLOTS, (id.sequence % PAGE_SLOTS) as usize);
        if let Some(page) = session.pages.get(&number)
            && page.verdicts.get(slot).is_some_and(|verdict| *verdict != 0)
            && !planted("no-deduplication")
        {
            return if page.fingerprints[slot] == id.fingerprint {
                Verdict::from_code(page.verdicts[slot])
            } else {
                Verdict::IdReused
            };
        }
        let verdict = run();
        if !verdict.is_final() {
            return verdict;
        }

        self.clock += 1;
        session.head.last_used = self.clock;
        let page = session.pages.entry(number).or_insert_with(|| {
            self.pages += 1;
            SessionPage::default()
        });
        if page.verdicts.len() <= slot {
            page.verdicts.resize(slot + 1, 0);
            page.fingerprints.resize(slot + 1, 0);
        }
        (page.last_used, page.verdicts[slot], page.fingerprints[slot]) = (self.clock, verdict.code(), id.fingerprint);
        if session.pages.len() > PAGES_PER_SESSION {
            self.forget_first_page(id.session);
        }
        if self.pages > PAGES {
            self.forget_idle_pages();
        }
        verdict
    }

    fn forget_first_page(&mut self, id: u64) {
        let Some(session) = self.sessions.get_mut(&id) else { return };
        let Some((number, page)) = session.pages.pop_first() else { return };
        // Only up to the page's last used number, so that an idle session can go on counting.
        session.head.floor = number * PAGE_SLOTS + (page.verdicts.len() as u64 - 1);
        self.pages -= 1;
        self.forgotten.insert((id, Some(number)));
    }

    fn forget_idle_pages(&mut self) {
        let pages =
            self.sessions.iter().flat_map(|(id, session)| session.pages.values().map(|page| (page.last_used, *id)));
        oldest_quarter(pages).for_each(|id| self.forget_first_page(id));
    }

    fn forget_idle_sessions(&mut self) {
        for id in oldest_quarter(self.sessions.iter().map(|(id, session)| (session.head.last_used, *id))) {
            let pages = self.sessions.remove(&id).unwrap_or_default().pages;
            self.pages -= pages.len();
            self.forgotten.extend(pages.into_keys().map(Some).chain([None]).map(|page| (id, page)));
        }
    }

    pub fn write_changes(&mut self, changes: &mut Changes) {
        let forgotten = std::mem::take(&mut self.forgotten);
        for (id, page) in &forgotten {
            match page {
                Some(page) => changes.delete(&[&[ROW], &id.to_be_bytes(), &page.to_be_bytes()]),
                None => changes.delete(&[&[ROW], &id.to_be_bytes()]),
            }
        }
        for (id, session) in &self.sessions {
            let floor_has_risen = || forgotten.range((*id, None)..=(*id, Some(u64::MAX))).next().is_some();
            if session.head.last_used > self.saved_clock || floor_has_risen() {
                changes.put(&[&[ROW], &id.to_be_bytes()], &session.head.encode_to_vec());
            }
            for (number, page) in session.pages.iter().filter(|(_, page)| page.last_used > self.saved_clock) {
                changes.put(&[&[ROW], &id.to_be_bytes(), &number.to_be_bytes()], &page.encode_to_vec());
            }
        }
        self.saved_clock = self.clock;
    }

    /// Takes back a row, whose key comes without its first byte.
    pub fn restore(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let (id, page) = key.split_at(key.len().min(8));
        let session = self.sessions.entry(trailing_number(id)?).or_default();
        if page.is_empty() {
            session.head = decode(value)?;
            self.clock = self.clock.max(session.head.last_used);
            self.saved_clock = self.clock;
        } else {
            session.pages.insert(trailing_number(page)?, decode(value)?);
            self.pages += 1;
        }
        Ok(())
    }

    pub fn digest(&self) -> u64 {
        self.sessions.iter().fold(self.clock, |hash, (id, session)| {
            let hash = [*id, session.head.floor, session.head.last_used].into_iter().fold(hash, mix);
            session
                .pages
                .iter()
                .fold(hash, |hash, (number, page)| mix(mix(hash, *number), xxh3_64(&page.encode_to_vec())))
        })
    }
}

/// The ids of the quarter that was used longest ago.
fn oldest_quarter<I: Iterator<Item = (u64, u64)>>(uses: I) -> std::vec::IntoIter<u64> {
    let mut uses: Vec<(u64, u64)> = uses.collect();
    uses.sort_unstable();
    uses[..uses.len() / 4].iter().map(|(_, id)| *id).collect::<Vec<_>>().into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(sessions: &mut Sessions, session: u64, sequence: u64, verdict: Verdict) -> Verdict {
        sessions.once(RequestId { session, sequence, fingerprint: 0 }, || verdict)
    }

    #[test]
    fn a_known_id_gets_its_first_verdict_and_another_body_is_refused() {
        let mut sessions = Sessions::default();
        sessions.open(1);
        assert_eq!(run(&mut sessions, 1, 1, Verdict::Full), Verdict::Full);
        assert_eq!(run(&mut sessions, 1, 1, Verdict::Done(7)), Verdict::Done(7));
        assert_eq!(run(&mut sessions, 1, 1, Verdict::Done(8)), Verdict::Done(7));
        assert_eq!(
            sessions.once(RequestId { session: 1, sequence: 1, fingerprint: 5 }, || unreachable!()),
            Verdict::IdReused
        );
        assert_eq!(run(&mut sessions, 2, 1, Verdict::Done(9)), Verdict::Expired);
        assert_eq!(run(&mut sessions, 1, u64::MAX, Verdict::Done(9)), Verdict::Done(9));
    }

    #[test]
    fn a_session_remembers_its_latest_65000_and_never_reruns_the_rest() {
        let mut sessions = Sessions::default();
        sessions.open(1);
        let last = 100_096; // the first number of a page, when the window is at its shortest
        for sequence in 1..=last {
            run(&mut sessions, 1, sequence, Verdict::Done(sequence));
        }
        for sequence in 1..=last {
            let again = run(&mut sessions, 1, sequence, Verdict::Done(0));
            assert!(again == Verdict::Done(sequence) || (again == Verdict::Expired && sequence <= last - 65_000));
        }
        assert_eq!(run(&mut sessions, 1, 1, Verdict::Done(0)), Verdict::Expired);
    }

    #[test]
    fn an_idle_session_loses_its_outcomes_to_busy_ones_but_can_go_on() {
        let mut sessions = Sessions::default();
        for session in 1..=PAGES as u64 + 1 {
            sessions.open(session);
            run(&mut sessions, session, 1, Verdict::Done(session));
        }
        assert_eq!(run(&mut sessions, 1, 1, Verdict::Done(0)), Verdict::Expired);
        assert_eq!(run(&mut sessions, 1, 2, Verdict::Done(0)), Verdict::Done(0));
        (0..SESSIONS as u64).for_each(|session| sessions.open(1 << 32 | session));
        assert_eq!(run(&mut sessions, 2, 2, Verdict::Done(0)), Verdict::Expired);
        assert!(sessions.sessions.len() <= SESSIONS);
    }
}
