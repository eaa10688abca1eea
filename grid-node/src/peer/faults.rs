use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use parking_lot::RwLock;

/// What happens to the messages that a node sends to one peer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct LinkFault {
    /// They vanish, and the connection stays open, as with a real partition.
    pub blocked: bool,
    pub delay: Duration,
}

/// The faults in force on a node's outgoing links. Only a local test cluster sets any.
#[derive(Debug, Clone, Default)]
pub struct LinkFaults {
    by_peer: Arc<RwLock<BTreeMap<u32, LinkFault>>>,
}

impl LinkFaults {
    pub fn set(&self, by_peer: BTreeMap<u32, LinkFault>) {
        *self.by_peer.write() = by_peer;
    }

    fn get(&self, peer: u32) -> LinkFault {
        self.by_peer.read().get(&peer).copied().unwrap_or_default()
    }

    /// The messages for `peer` that get through, when they do.
    pub(super) fn apply<T: Send + 'static>(
        &self,
        peer: u32,
        messages: impl Stream<Item = T> + Send + 'static,
    ) -> BoxStream<'static, T> {
        let faults = self.clone();
        messages
            .filter_map(move |message| {
                let fault = faults.get(peer);
                async move {
                    if !fault.delay.is_zero() {
                        tokio::time::sleep(fault.delay).await;
                    }
                    (!fault.blocked).then_some(message)
                }
            })
            .boxed()
    }

    /// For messages that are of no use with a gap among them.
    pub(super) fn until_blocked<S: Stream>(&self, peer: u32, messages: S) -> impl Stream<Item = S::Item> + use<S> {
        let faults = self.clone();
        messages.take_while(move |_| ready(!faults.get(peer).blocked))
    }
}
