//! `tallygrid security`, and the files that it makes. What a server does with them is in `serve`.

mod authority;
mod folder;
mod identity;
mod tokens;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, ValueEnum};

use crate::Global;
use authority::{AUTHORITY_DAYS, Hosts};
use folder::Folder;
pub use identity::Identity;
pub use tokens::{Grant, Level, Tokens};

pub const AUTHORITY_FILE: &str = "ca.pem";
const CERTIFICATE_FILE: &str = "node.pem";
const KEY_FILE: &str = "node.key";
const TOKENS_FILE: &str = "tokens";

#[derive(Args)]
pub struct Command {
    #[command(subcommand)]
    action: Action,
    /// The folder of the authority, the tokens and each node's files
    #[arg(long, global = true, value_name = "DIR", default_value = "tallygrid-security")]
    dir: PathBuf,
}

#[derive(Subcommand)]
enum Action {
    /// Make an authority, a certificate for each node, and a token of each level
    Init(Nodes),
    /// Make certificates for more nodes or services
    AddNode {
        #[command(flatten)]
        nodes: Nodes,
        /// Replace the certificate and key of a node that has them
        #[arg(long)]
        renew: bool,
    },
    /// Add, revoke or list tokens
    #[command(subcommand)]
    Token(TokenAction),
}

#[derive(Args)]
struct Nodes {
    /// For each node or service, the names and IP addresses at which it is reached, separated by commas
    #[arg(required = true, value_name = "HOST[,HOST...]")]
    hosts: Vec<Hosts>,
    /// How long the nodes' certificates last
    // Apple's systems refuse a server's certificate that lasts over 825 days.
    #[arg(long, value_name = "N", default_value_t = 820)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(AUTHORITY_DAYS)))]
    days: u32,
}

#[derive(Subcommand)]
enum TokenAction {
    /// Make a token, and write it to clients/NAME.token
    Add {
        name: String,
        /// What it allows
        #[arg(long, value_enum)]
        level: Level,
    },
    /// Take a token back
    Revoke { name: String },
    /// Show each token's name and level
    List,
}

pub fn run(Command { action, dir }: Command, global: &Global) -> Result<()> {
    let mut made = Vec::new();
    match action {
        Action::Init(nodes) => {
            nodes.check()?;
            let folder = Folder::create(&dir)?;
            made.push(("every client's --ca".into(), folder.authority_file()));
            for level in Level::value_variants() {
                made.push((format!("--token-file, to {level}"), folder.add_token(&level.to_string(), *level)?));
            }
            made.extend(nodes.add(&folder, false)?);
        }
        Action::AddNode { nodes, renew } => {
            nodes.check()?;
            made = nodes.add(&Folder::open(&dir)?, renew)?;
        }
        Action::Token(TokenAction::Add { name, level }) => {
            made.push((format!("--token-file, to {level}"), Folder::open(&dir)?.add_token(&name, level)?));
            remind_to_copy(&dir);
        }
        Action::Token(TokenAction::Revoke { name }) => {
            Folder::open(&dir)?.revoke_token(&name)?;
            remind_to_copy(&dir);
            return Ok(());
        }
        Action::Token(TokenAction::List) => {
            let tokens = Folder::open(&dir)?.tokens()?;
            let mut rows = global.rows(&["name", "level"]);
            for grant in tokens.grants() {
                rows.write([(&grant.name).into(), grant.level.to_string().into()])?;
            }
            return rows.finish();
        }
    }
    let mut rows = global.rows(&["path", "use"]);
    made.into_iter().try_for_each(|(purpose, path)| rows.write([path.display().to_string().into(), purpose.into()]))?;
    rows.finish()
}

impl Nodes {
    fn check(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        for host in self.hosts.iter().map(Hosts::first) {
            ensure!(seen.insert(host), "`{host}` is given twice; servers on one host can share its folder");
        }
        Ok(())
    }

    fn add(&self, folder: &Folder, renew: bool) -> Result<Vec<(String, PathBuf)>> {
        let add = |hosts: &Hosts| {
            Ok((format!("--security, on {}", hosts.first()), folder.add_node(hosts, self.days, renew)?))
        };
        self.hosts.iter().map(add).collect()
    }
}

fn remind_to_copy(dir: &Path) {
    let file = dir.join(TOKENS_FILE);
    eprintln!("This counts at a server once {} is copied to its --security folder.", file.display());
}

/// A file's text, which is UTF-8 unless a byte order mark says otherwise.
pub fn read(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
