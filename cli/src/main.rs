//! The `tallygrid` command: argument parsing, wiring and output. Each group of commands has a module.

mod backup;
mod baskets;
mod bench;
mod cluster;
mod connect;
mod console;
mod demo;
mod examples;
mod exit;
mod grid;
mod logs;
mod metering;
mod output;
mod security;
mod serve;
mod stages;
mod status;
mod tweets;

use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use grid::{keyspaces, kv, nodes, streams};
use output::{Format, Rows};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;
/// How long a server keeps freed memory. Logs and checkpoints free much and soon need it again, and faulting it back in
/// stalls commits.
const PURGE_DELAY_MS: std::ffi::c_long = 5000;

/// A replicated in-memory grid, with exact live totals for meter readings.
#[derive(Parser)]
#[command(name = "tallygrid", version, after_help = exit::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    global: Global,
    #[command(flatten)]
    logs: logs::Logs,
}

/// Options that every command takes, before or after its name.
#[derive(Args)]
#[command(next_help_heading = "Global options")]
struct Global {
    /// The servers to talk to, separated by commas
    #[arg(long, global = true, env = "TALLYGRID_ADDR", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(default_value = connect::DEFAULT_ADDRESS)]
    addr: Vec<String>,
    #[command(flatten)]
    connection: connect::Options,
    /// How to print results
    #[arg(long, global = true, value_enum, default_value_t)]
    format: Format,
}

impl Global {
    /// Starts a result with these columns on standard output.
    fn rows(&self, columns: &[impl AsRef<str>]) -> Rows {
        Rows::to_stdout(self.format, columns)
    }
}

#[derive(Subcommand)]
enum Command {
    /// Start three nodes, meter a simulated city, kill the leader midway, and check the totals
    Demo(demo::Args),
    #[command(flatten)]
    Serve(serve::Command),
    /// Run a cluster of local processes, and break it
    Cluster(cluster::Command),
    /// Make the certificates and tokens that protect a cluster
    Security(security::Command),
    /// Say whether the system is ready; exits 0 once it is
    Status,
    /// Show, drain and remove the nodes of a running cluster
    #[command(subcommand)]
    Nodes(nodes::Command),
    /// Create, list and drop keyspaces
    #[command(subcommand)]
    Keyspaces(keyspaces::Command),
    /// Read and change values and counters
    #[command(subcommand)]
    Kv(kv::Command),
    /// Append to streams, read them, and tend their consumers
    #[command(subcommand)]
    Streams(streams::Command),
    /// Put a running system under load, and measure it
    #[command(subcommand)]
    Bench(bench::Command),
    #[command(flatten)]
    Metering(metering::Command),
    /// Load, list and replay tweets
    #[command(subcommand)]
    Tweets(tweets::Command),
    #[command(flatten)]
    Stages(stages::Command),
    /// Show and change where raw readings are stored
    #[command(subcommand)]
    Baskets(baskets::Command),
    #[command(flatten)]
    Backup(backup::Command),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(tallygrid completions bash)")]
    Completions { shell: clap_complete::Shell },
}

impl Command {
    async fn run(self, global: &Global) -> anyhow::Result<()> {
        match self {
            Self::Backup(command) => backup::run(command, global).await,
            Self::Streams(command) => streams::run(command, global).await,
            Self::Completions { shell } => print_completions(shell),
            Self::Baskets(command) => baskets::run(command, global).await,
            Self::Serve(command) => serve::run(command, global).await,
            Self::Cluster(command) => cluster::run(command, global).await,
            Self::Demo(args) => demo::run(args, global).await,
            Self::Metering(command) => metering::run(command, global).await,
            Self::Tweets(command) => tweets::run(command, global).await,
            Self::Stages(command) => stages::run(command, global).await,
            Self::Nodes(command) => nodes::run(command, global).await,
            Self::Keyspaces(command) => keyspaces::run(command, global).await,
            Self::Kv(command) => kv::run(command, global).await,
            Self::Bench(command) => bench::run(command, global),
            Self::Security(command) => security::run(command, global),
            Self::Status => status::run(global).await,
        }
    }
}

fn command_line() -> clap::Command {
    examples::add(Cli::command(), "")
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    // Into memory first, since the generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command_line(), "tallygrid", &mut script);
    std::io::Write::write_all(&mut std::io::stdout(), &script).map_err(output::output_error)
}

#[tokio::main]
async fn main() -> ExitCode {
    let Cli { command, global, logs } =
        Cli::from_arg_matches(&command_line().get_matches()).unwrap_or_else(|error| error.exit());
    let is_server = matches!(command, Command::Serve(_));
    logs.install(is_server);
    if is_server {
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    }
    let code = exit::report(command.run(&global).await);
    if is_server {
        // An ordinary exit destroys RocksDB's statics under the threads that still use them, which aborts the process.
        signal_hook::low_level::exit(code.into());
    }
    code.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_clash() {
        Cli::command().debug_assert();
    }

    #[test]
    fn global_options_may_follow_the_command() {
        let cli = Cli::parse_from(["tallygrid", "status", "--addr", "a:1,b:2", "--format", "csv"]);
        assert_eq!(cli.global.addr, ["a:1", "b:2"]);
        assert_eq!(cli.global.format, Format::Csv);
    }
}
