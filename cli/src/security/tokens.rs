//! Tokens, and the file of their hashes that servers are given.

use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use hex::FromHex;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use subtle::ConstantTimeEq;

/// Every call is compared with every token.
const MOST_TOKENS: usize = 1000;
const NAME_BYTES: usize = 63;
const HEADING: &str = "# NAME LEVEL SHA-256. Servers read this file again every second.\n";

/// What a token allows. Each level includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Level {
    /// Query, watch, and see pages and metrics
    Read,
    /// Also change keys, streams and readings
    Write,
    /// Also change the cluster, and back it up
    Admin,
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.to_possible_value().expect("no level is skipped").get_name())
    }
}

/// What a server knows of a token. A token is 256 random bits, so a plain hash of it cannot be searched for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Grant {
    pub name: String,
    pub level: Level,
    hash: [u8; 32],
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    grants: Vec<Grant>,
}

impl Tokens {
    pub fn load(path: &Path) -> Result<Self> {
        super::read(path)?.parse().with_context(|| format!("in {}", path.display()))
    }

    pub fn grants(&self) -> &[Grant] {
        &self.grants
    }

    /// The place of a token's grant. The time taken does not depend on how much of any hash matches.
    pub fn position(&self, token: &[u8]) -> Option<usize> {
        let hash = hash(token);
        self.grants.iter().position(|grant| grant.hash.ct_eq(&hash).into())
    }

    /// Makes a token, and returns it this once.
    pub fn issue(&mut self, name: &str, level: Level) -> Result<String> {
        let random = ring::rand::generate::<[u8; 32]>(&SystemRandom::new());
        let token =
            format!("tg_{}", hex::encode(random.map_err(|_| anyhow!("the system gives no random bytes"))?.expose()));
        self.add(Grant { name: name.into(), level, hash: hash(token.as_bytes()) })?;
        Ok(token)
    }

    pub fn revoke(&mut self, name: &str) -> Result<()> {
        let at = self.grants.iter().position(|grant| grant.name == name);
        self.grants.remove(at.with_context(|| format!("no token is named `{name}`"))?);
        Ok(())
    }

    fn add(&mut self, grant: Grant) -> Result<()> {
        let name = &grant.name;
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        ensure!(
            (1..=NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed),
            "a token's name has 1 to {NAME_BYTES} ASCII letters, digits, `-` and `_`"
        );
        for other in &self.grants {
            // Some file systems would take both names for one file.
            ensure!(!other.name.eq_ignore_ascii_case(name), "a token is already named `{}`", other.name);
            ensure!(other.hash != grant.hash, "`{name}` and `{}` are the same token", other.name);
        }
        ensure!(self.grants.len() < MOST_TOKENS, "there may be at most {MOST_TOKENS} tokens");
        self.grants.push(grant);
        Ok(())
    }
}

impl std::str::FromStr for Tokens {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut tokens = Self::default();
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            if !line.is_empty() && !line.starts_with('#') {
                parse_grant(line).and_then(|grant| tokens.add(grant)).with_context(|| format!("line {number}"))?;
            }
        }
        Ok(tokens)
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(HEADING)?;
        self.grants
            .iter()
            .try_for_each(|Grant { name, level, hash }| writeln!(out, "{name} {level} {}", hex::encode(hash)))
    }
}

/// No error quotes the line, since someone may have put a token itself there.
fn parse_grant(line: &str) -> Result<Grant> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [name, level, hash] = fields.try_into().ok().context("a line is NAME LEVEL SHA-256")?;
    let level = Level::from_str(level, false).ok().context("the level is read, write or admin")?;
    let hash = <[u8; 32]>::from_hex(hash).ok().context("the hash is 64 hexadecimal digits")?;
    Ok(Grant { name: name.into(), level, hash })
}

fn hash(token: &[u8]) -> [u8; 32] {
    digest(&SHA256, token).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_knows_a_token_without_holding_it() {
        let mut tokens = Tokens::default();
        let [reader, admin] = [("a", Level::Read), ("b", Level::Admin)].map(|(n, l)| tokens.issue(n, l).unwrap());
        let text = tokens.to_string();
        assert!(!text.contains(&reader[3..]));
        let mut read: Tokens = text.replace('\n', " \r\n\r\n").parse().unwrap();
        assert_eq!(read, tokens);
        assert_eq!(read.position(admin.as_bytes()), Some(1));
        assert_eq!(read.position(hex::encode(read.grants[1].hash).as_bytes()), None);
        read.revoke("a").unwrap();
        assert_eq!(read.position(reader.as_bytes()), None);
        assert!(read.issue("B", Level::Read).is_err() && read.issue("../c", Level::Read).is_err());
    }

    #[test]
    fn a_bad_line_is_named_and_not_quoted() {
        let hash = "0".repeat(64);
        for line in ["tg_secret", "a read tg_secret", &format!("a secret {hash}"), &format!("b read {hash}")] {
            let error = format!("{:#}", format!("first read {hash}\n{line}").parse::<Tokens>().unwrap_err());
            assert!(error.starts_with("line 2") && !error.contains("secret"), "{error}");
        }
    }
}
