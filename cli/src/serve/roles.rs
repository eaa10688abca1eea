//! Starts the parts of the pipeline that a process is to run.

use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use tallygrid_pipeline::baskets;
use tallygrid_pipeline::metering;
use tallygrid_pipeline::runtime::Runtime;
use tallygrid_pipeline::store::{StoreUrl, holds_password};
use tallygrid_pipeline::tweets::{self, Location};
use tonic::service::RoutesBuilder;

use super::config::Config;

/// A part of the pipeline.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Role {
    /// Takes readings in, and answers queries on them
    Ingest,
    /// Adds each meter's place in the hierarchy
    Enrichment,
    /// Turns readings into totals
    Analysis,
    /// Decides which baskets a reading belongs in
    Router,
    /// Stores baskets
    Writer,
    /// Runs the tweet pipeline
    Tweets,
}

/// Options of the pipeline that differ from one process to the next.
#[derive(Args)]
pub struct PipelineArgs {
    /// Where to store baskets: rocksdb:FOLDER, postgres://... or clickhouse://...; repeat it for several servers
    /// [default: in the data folder]
    // Text, since clap would print a URL that it cannot parse, password and all.
    #[arg(long, value_name = "URL", env = "TALLYGRID_STORE", hide_env_values = true)]
    store: Vec<String>,
    /// Names this process's basket servers, and must never change [default: node-K, or the address]
    #[arg(long, value_name = "NAME")]
    server_name: Option<String>,
    /// Keep this process's basket servers for the members that are pinned to this group
    #[arg(long, value_name = "NAME")]
    group: Option<String>,
    /// A feed or a file of tweets to read; repeat it for several
    #[arg(long, value_name = "URL|FILE")]
    source: Vec<Location>,
    /// Lines of term<TAB>score, in place of the built-in sentiment lexicon
    #[arg(long, value_name = "URL|FILE")]
    lexicon: Option<Location>,
    /// Where to store tweets: rocksdb:FOLDER or postgres://... [default: the first PostgreSQL --store, or in the data
    /// folder]
    #[arg(long, value_name = "URL", env = "TALLYGRID_TWEET_STORE", hide_env_values = true)]
    tweet_store: Option<String>,
}

/// What a process's roles are started with.
pub struct Roles<'a> {
    pub roles: &'a [Role],
    pub args: &'a PipelineArgs,
    pub config: &'a Config,
    pub data: &'a Path,
    /// Names the process across restarts, even if its address changes.
    pub name: String,
    /// Whether this process is the whole system.
    pub is_alone: bool,
}

impl Roles<'_> {
    pub async fn start(self, runtime: &Runtime, routes: &mut RoutesBuilder) -> Result<()> {
        let reader = baskets::start(runtime, self.baskets()?, routes)?;
        let [ingest, enrichment, analysis] =
            [Role::Ingest, Role::Enrichment, Role::Analysis].map(|role| self.roles.contains(&role));
        metering::start(
            runtime,
            self.config.metering(),
            metering::Roles { ingest, enrichment, analysis },
            reader,
            routes,
        )?;
        if self.roles.contains(&Role::Tweets) {
            let mut settings = self.config.tweets.clone();
            settings.sources.extend_from_slice(&self.args.source);
            settings.lexicon = self.args.lexicon.clone().or(settings.lexicon);
            tweets::start(runtime, &settings, &self.tweet_store()?, routes).await?;
        }
        Ok(())
    }

    fn tweet_store(&self) -> Result<StoreUrl> {
        // Without baskets to store, --store can only be meant for tweets.
        let suits = |url: &&String| url.starts_with("postgres") || !self.roles.contains(&Role::Writer);
        let url = self.args.tweet_store.as_ref().or(self.args.store.iter().find(suits));
        url.map_or_else(|| Ok(StoreUrl::Embedded(self.data.join("tweets"))), |url| parse_store(url))
    }

    fn baskets(&self) -> Result<baskets::Settings> {
        let mut stores = Vec::new();
        if self.roles.contains(&Role::Writer) {
            stores = self.args.store.iter().map(|url| parse_store(url)).collect::<Result<_>>()?;
            if stores.is_empty() {
                stores.push(StoreUrl::Embedded(self.data.join("baskets")));
            }
        }
        Ok(baskets::Settings {
            copies: self.config.copies.unwrap_or(if self.is_alone && stores.len() == 1 { 1 } else { 2 }),
            stores,
            name: self.args.server_name.clone().unwrap_or_else(|| self.name.clone()),
            group: self.args.group.clone().unwrap_or_default(),
            router: self.roles.contains(&Role::Router),
        })
    }
}

/// A URL from the environment may hold a password. Anyone on the machine can read one in the arguments.
fn parse_store(url: &str) -> Result<StoreUrl> {
    let store = url.parse()?;
    let is_argument = std::env::args_os().any(|argument| argument.to_string_lossy().ends_with(url));
    ensure!(
        !(is_argument && holds_password(url)),
        "every user of this machine can read a password on the command line. Write {store}?password_file=FILE, or set \
         PGPASSWORD or CLICKHOUSE_PASSWORD"
    );
    Ok(store)
}
