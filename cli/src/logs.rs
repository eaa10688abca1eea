//! Structured logs, on standard error.

use std::io::{IsTerminal, stderr};

use clap::{Args, ValueEnum};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Logs {
    /// What to log: a level, or a list such as `warn,tallygrid_node=debug` [default: info for servers, else warn]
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
        let filter = self.log.unwrap_or_else(|| {
            // openraft warns, for each group and several times a second, about every peer that is down.
            Targets::new()
                .with_default(LevelFilter::WARN)
                .with_target("openraft", LevelFilter::OFF)
                .with_target("tallygrid", if is_server { LevelFilter::INFO } else { LevelFilter::WARN })
        });
        let registry = tracing_subscriber::registry().with(filter);
        let lines = tracing_subscriber::fmt::layer().with_writer(stderr).log_internal_errors(false);
        match self.log_format {
            LogFormat::Text => registry.with(lines.with_ansi(stderr().is_terminal())).init(),
            LogFormat::Json => registry.with(lines.json()).init(),
        }
    }
}
