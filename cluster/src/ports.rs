//! Ports that stay a cluster's own while its nodes are down, however many clusters start at once.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;

use anyhow::{Context, Result};

pub const BLOCK_PORTS: u16 = 32;
/// Below the ports that the system hands out by itself, to connections and to listeners on port 0.
const BLOCKS: Range<u16> = 20_000 / BLOCK_PORTS..32_000 / BLOCK_PORTS;
const ATTEMPTS: usize = 1000;

/// A run of loopback ports. Listening on the port before them is the lock on all of them.
pub struct PortBlock {
    pub first: SocketAddr,
    _lock: TcpListener,
}

impl PortBlock {
    pub fn reserve() -> Result<Self> {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok();
        let try_block = |_| {
            let base = fastrand::u16(BLOCKS) * BLOCK_PORTS;
            let block = Self { _lock: bind(base)?, first: (Ipv4Addr::LOCALHOST, base + 1).into() };
            (base + 1..base + BLOCK_PORTS).all(|port| bind(port).is_some()).then_some(block)
        };
        (0..ATTEMPTS).find_map(try_block).context("found no free ports between 20000 and 32000")
    }
}
