//! The tokens that a running server accepts, kept in step with their file.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use parking_lot::RwLock;

use crate::security::{Grant, Tokens};

const REREAD: Duration = Duration::from_secs(1);

pub struct Keyring {
    file: PathBuf,
    /// The tokens, and a pass for each in the same order.
    current: RwLock<(Tokens, Vec<Arc<Pass>>)>,
}

/// Held by each call that a token let in.
pub struct Pass {
    pub grant: Grant,
    revoked: AtomicBool,
}

impl Pass {
    pub fn is_revoked(&self) -> bool {
        self.revoked.load(Relaxed)
    }
}

impl Keyring {
    pub fn load(file: PathBuf) -> Result<Self> {
        let keyring = Self { file, current: RwLock::default() };
        keyring.reread()?;
        Ok(keyring)
    }

    pub fn find(&self, token: &[u8]) -> Option<Arc<Pass>> {
        let (tokens, passes) = &*self.current.read();
        tokens.position(token).map(|at| passes[at].clone())
    }

    /// While the file is missing or wrong, the tokens stay as they were.
    pub async fn follow(self: Arc<Self>) -> Result<()> {
        let mut last_complaint = None;
        loop {
            tokio::time::sleep(REREAD).await;
            let keyring = self.clone();
            let complaint = tokio::task::spawn_blocking(move || keyring.reread()).await?.err();
            let complaint = complaint.map(|error| format!("{error:#}"));
            if let Some(error) = complaint.as_ref().filter(|_| complaint != last_complaint) {
                tracing::error!(%error, "the tokens stay as they were");
            }
            last_complaint = complaint;
        }
    }

    fn reread(&self) -> Result<()> {
        let tokens = Tokens::load(&self.file)?;
        if self.current.read().0 == tokens {
            return Ok(());
        }
        tracing::info!(count = tokens.grants().len(), "took in the tokens");
        let mut current = self.current.write();
        let mut left = std::mem::take(&mut current.1);
        let pass_for = |grant: &Grant| match left.iter().position(|pass| pass.grant == *grant) {
            Some(at) => left.swap_remove(at),
            None => Arc::new(Pass { grant: grant.clone(), revoked: false.into() }),
        };
        let passes = tokens.grants().iter().map(pass_for).collect();
        left.iter().for_each(|pass| pass.revoked.store(true, Relaxed));
        *current = (tokens, passes);
        Ok(())
    }
}
