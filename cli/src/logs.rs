//! Structured logs, on standard error.

use std::io::{IsTerminal, stderr};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

const RAFT: &str = "openraft";

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Logs {
    /// What to log: a level, or a list such as `warn,tallygrid_node=debug`. openraft logs only if the list names it
    /// [default: info for servers, else warn]
    #[arg(long, global = true, env = "TALLYGRID_LOG", value_name = "FILTER")]
    log: Option<Targets>,
    /// How to write logs
    #[arg(long, global = true, env = "TALLYGRID_LOG_FORMAT", value_enum, default_value_t, value_name = "FORMAT")]
    log_format: LogFormat,
}

#[derive(Clone, Copy, Default, ValueEnum)]
enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Logs {
    pub fn install(self, is_server: bool) {
        let mut filter = self.log.unwrap_or_else(|| {
            Targets::new()
                .with_default(LevelFilter::WARN)
                .with_target("tallygrid", if is_server { LevelFilter::INFO } else { LevelFilter::WARN })
        });
        // It warns at every first start, and several times a second for each group about every peer that is down.
        if filter.iter().all(|(target, _)| target != RAFT) {
            filter = filter.with_target(RAFT, LevelFilter::OFF);
        }
        let registry = tracing_subscriber::registry().with(filter);
        let lines = tracing_subscriber::fmt::layer().with_writer(stderr).log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => registry.with(lines.with_ansi(stderr().is_terminal())).init(),
            LogFormat::Json => registry.with(lines.json()).init(),
        }
    }
}
