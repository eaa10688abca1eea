//! The operator's folder: the authority, the tokens, and a folder for each node.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

use super::authority::{Authority, Hosts};
use super::tokens::{Level, Tokens};
use super::{AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, TOKENS_FILE, read};

const AUTHORITY_KEY_FILE: &str = "ca.key";

pub struct Folder {
    path: PathBuf,
    /// Two commands at once would each undo the other's change to the tokens, which could be a revocation.
    _lock: File,
}

impl Folder {
    /// Makes an authority, with no tokens and no nodes.
    pub fn create(path: &Path) -> Result<Self> {
        make_folder(path)?;
        let folder = Self::lock(path)?;
        for name in [AUTHORITY_KEY_FILE, AUTHORITY_FILE, TOKENS_FILE] {
            let file = path.join(name);
            ensure!(
                !file.exists(),
                "{} exists. Add to it with `tallygrid security add-node`, or name another --dir",
                file.display()
            );
        }
        let issued = Authority::generate()?.own_certificate()?;
        write(&path.join(AUTHORITY_KEY_FILE), issued.key)?;
        write(&path.join(AUTHORITY_FILE), issued.certificate)?;
        folder.save(&Tokens::default())?;
        Ok(folder)
    }

    pub fn open(path: &Path) -> Result<Self> {
        ensure!(
            path.join(TOKENS_FILE).exists(),
            "{} was not made by `tallygrid security init`; name the folder that was with --dir",
            path.display()
        );
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self> {
        let lock = File::open(path).and_then(|lock| lock.lock().map(|()| lock));
        Ok(Self { path: path.into(), _lock: lock.with_context(|| format!("cannot lock {}", path.display()))? })
    }

    pub fn authority_file(&self) -> PathBuf {
        self.path.join(AUTHORITY_FILE)
    }

    /// Returns the node's folder.
    pub fn add_node(&self, hosts: &Hosts, days: u32, renew: bool) -> Result<PathBuf> {
        let node = self.path.join("nodes").join(hosts.first());
        let exists = node.join(CERTIFICATE_FILE).exists();
        ensure!(renew || !exists, "{} already has a certificate; --renew replaces it", node.display());
        let key_file = self.path.join(AUTHORITY_KEY_FILE);
        let authority = Authority::from_key(&read(&key_file)?).with_context(|| key_file.display().to_string())?;
        let issued = authority.issue(hosts, days)?;
        write(&node.join(AUTHORITY_FILE), read(&self.authority_file())?)?;
        write(&node.join(TOKENS_FILE), self.tokens()?.to_string())?;
        write(&node.join(KEY_FILE), issued.key)?;
        write(&node.join(CERTIFICATE_FILE), issued.certificate)?;
        Ok(node)
    }

    pub fn tokens(&self) -> Result<Tokens> {
        Tokens::load(&self.path.join(TOKENS_FILE))
    }

    /// Returns the file that holds the new token.
    pub fn add_token(&self, name: &str, level: Level) -> Result<PathBuf> {
        let mut tokens = self.tokens()?;
        let token = tokens.issue(name, level)?;
        write(&self.token_file(name), format!("{token}\n"))?;
        self.save(&tokens)?;
        Ok(self.token_file(name))
    }

    pub fn revoke_token(&self, name: &str) -> Result<()> {
        let mut tokens = self.tokens()?;
        tokens.revoke(name)?;
        self.save(&tokens)?;
        // It may have been moved to its user, and is worth nothing now.
        let _ = fs::remove_file(self.token_file(name));
        Ok(())
    }

    fn token_file(&self, name: &str) -> PathBuf {
        self.path.join("clients").join(format!("{name}.token"))
    }

    /// The operator's own copy comes last, so a command that fails midway can be run again.
    fn save(&self, tokens: &Tokens) -> Result<()> {
        let nodes = self.path.join("nodes");
        if nodes.exists() {
            for node in fs::read_dir(&nodes).with_context(|| format!("cannot list {}", nodes.display()))? {
                let node = node?.path();
                if node.is_dir() {
                    write(&node.join(TOKENS_FILE), tokens.to_string())?;
                }
            }
        }
        write(&self.path.join(TOKENS_FILE), tokens.to_string())
    }
}

fn make_folder(path: &Path) -> Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
}

/// Only its owner can read the file, and a server that reads it meanwhile sees all of the old or all of the new.
fn write(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    make_folder(path.parent().expect("every file is named within a folder"))?;
    let replace = || {
        let mut file = AtomicWriteFile::options().mode(0o600).preserve_mode(false).open(path)?;
        file.write_all(contents.as_ref())?;
        file.commit()
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
