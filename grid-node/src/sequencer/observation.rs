//! The node's half of conditions and returned totals: what to read for a batch, and what to tell the sequencer of it.

use tallygrid_proto::v1::{ReadRequest, ReadResponse};

use super::Batch;
use super::batch::Test;
use crate::shard::text;
use crate::wire::{Fact, Observation};

impl Batch<'_> {
    pub fn keys_to_observe(&self) -> ReadRequest {
        let mut request = ReadRequest::default();
        for probe in &self.probes {
            let keys = if matches!(probe.test, Test::Value(_)) { &mut request.values } else { &mut request.counters };
            keys.push(text(probe.key.1));
        }
        request
    }

    /// From the answer to [`Self::keys_to_observe`]. `None` if it is not one.
    pub fn observation(&self, found: &ReadResponse) -> Option<Observation> {
        let (mut values, mut counters) = (found.values.iter(), found.counters.iter());
        let facts = self.probes.iter().map(|probe| match probe.test {
            Test::Value(test) => Some(Fact { holds: test.holds(values.next()?.value.as_deref()), total: None }),
            _ => {
                let counter = counters.next()?;
                let total: i128 = counter.total.parse().ok()?;
                Some(Fact { holds: false, total: counter.exists.then(|| total.into()) })
            }
        });
        Some(Observation { version: found.version, facts: facts.collect::<Option<_>>()?, ..Observation::default() })
    }
}
