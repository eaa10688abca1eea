//! Real database servers on loopback, each in a temporary folder. They end with the program that started them.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::ports::PortBlock;
use crate::process::Process;
use crate::{PATIENCE, POLL, STOP_PATIENCE};

/// The password of every such server.
pub const PASSWORD: &str = "swordfish";
/// PostgreSQL refuses to run as root, so root runs the servers as `nobody`.
const NOBODY: u32 = 65534;
/// Runs a server, and signals it when standard input closes.
const LEASH: &str = r#"signal=$1; shift; exec 3<&0; (read -r _ <&3; kill -s "$signal" 0) >/dev/null 2>&1 & exec "$@""#;

pub struct Database {
    url: String,
    command: Vec<String>,
    /// Ends it at once, with no orderly shutdown.
    crash: Signal,
    /// What its log says each time it has started.
    ready: &'static str,
    process: Process,
    _ports: PortBlock,
    _folder: TempDir,
}

impl Database {
    /// Starts the newest of Debian's PostgreSQL servers, or else the one on the path.
    pub async fn postgres() -> Result<Self> {
        let (folder, ports) = (new_folder()?, PortBlock::reserve()?);
        let version = |path: &PathBuf| path.file_name()?.to_str()?.parse::<u32>().ok();
        let installed = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten().map(|entry| entry.path());
        let programs = installed.max_by_key(version).map(|newest| newest.join("bin")).unwrap_or_default();
        let login = write_password(&folder)?;
        let mut initdb = unprivileged(programs.join("initdb"), folder.path())?;
        initdb.args("-D data -U tallygrid -A md5 --pwfile password -E UTF8 --locale C --no-sync".split(' '));
        let made = tokio::process::Command::from(initdb).output().await.context("install the package postgresql")?;
        ensure!(made.status.success(), "initdb failed: {}", String::from_utf8_lossy(&made.stderr));
        let options = format!("-D data -h 127.0.0.1 -p {} -c unix_socket_directories=", ports.first.port());
        let program = programs.join("postgres").display().to_string();
        let database = Self {
            url: format!("postgres://tallygrid@{}/postgres?{login}", ports.first),
            command: [program].into_iter().chain(options.split(' ').map(String::from)).collect(),
            crash: Signal::SIGQUIT,
            ready: "ready to accept connections",
            process: Process { folder: folder.path().into() },
            _ports: ports,
            _folder: folder,
        };
        database.start().await.map(|()| database)
    }

    pub async fn clickhouse() -> Result<Self> {
        let (folder, ports) = (new_folder()?, PortBlock::reserve()?);
        let (port, data) = (ports.first.port(), folder.path().join("data").display().to_string());
        let config = format!(
            "<yandex><logger><level>information</level><console>1</console></logger>
             <listen_host>127.0.0.1</listen_host><http_port>{port}</http_port><path>{data}/</path>
             <mark_cache_size>268435456</mark_cache_size><users_config>config.xml</users_config>
             <profiles><default/></profiles><quotas><default/></quotas>
             <users><default><password>{PASSWORD}</password><networks><ip>127.0.0.1</ip></networks>
             <profile>default</profile><quota>default</quota></default></users></yandex>"
        );
        fs::write(folder.path().join("config.xml"), config)?;
        let debian = Path::new("/usr/sbin/clickhouse-server");
        let program = if debian.exists() { debian } else { Path::new("clickhouse-server") };
        let database = Self {
            url: format!("clickhouse://default@{}/default?{}", ports.first, write_password(&folder)?),
            command: vec![program.display().to_string(), "--config-file=config.xml".into()],
            crash: Signal::SIGKILL,
            ready: "Ready for connections",
            process: Process { folder: folder.path().into() },
            _ports: ports,
            _folder: folder,
        };
        database.start().await.context("is the package clickhouse-server installed?").map(|()| database)
    }

    /// For `--store`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Starts it again after [`Database::kill`], and waits until it takes connections.
    pub async fn start(&self) -> Result<()> {
        let starts = || fs::read_to_string(self.process.log()).unwrap_or_default().matches(self.ready).count();
        let (earlier, deadline) = (starts(), Instant::now() + PATIENCE);
        let mut command = unprivileged("sh", &self.process.folder)?;
        command.args(["-c", LEASH, "sh", self.crash.as_str().trim_start_matches("SIG")]).args(&self.command);
        self.process.spawn(command, false)?;
        while starts() == earlier {
            let is_starting = self.process.is_running() && Instant::now() < deadline;
            ensure!(is_starting, "{} did not start:\n{}", self.command[0], self.process.last_words()?);
            tokio::time::sleep(POLL).await;
        }
        Ok(())
    }

    /// Crashes it, and waits until it has gone.
    pub fn kill(&self) -> Result<()> {
        self.process.signal(self.crash)?;
        self.process.signal(Signal::SIGCONT)?;
        let deadline = Instant::now() + STOP_PATIENCE;
        while self.process.is_running() {
            ensure!(Instant::now() < deadline, "{} does not stop", self.command[0]);
            std::thread::sleep(POLL);
        }
        Ok(())
    }

    /// Freezes its first process, which is all of ClickHouse, until it is killed.
    pub fn freeze(&self) -> Result<()> {
        self.process.signal(Signal::SIGSTOP)
    }

    /// Crashes it, copies its files, and starts it again.
    pub async fn back_up(&self) -> Result<()> {
        self.replace_files("data", "backup").await
    }

    /// Crashes it, and starts it from the backup.
    pub async fn restore(&self) -> Result<()> {
        self.replace_files("backup", "data").await
    }

    async fn replace_files(&self, from: &str, to: &str) -> Result<()> {
        self.kill()?;
        let mut copy = unprivileged("sh", &self.process.folder)?;
        copy.args(["-c", r#"rm -rf "$2" && cp -a "$1" "$2""#, "sh", from, to]);
        ensure!(tokio::process::Command::from(copy).status().await?.success(), "cannot copy the database's files");
        self.start().await
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// Returns the option by which a store's URL names the file.
fn write_password(folder: &TempDir) -> Result<String> {
    let file = folder.path().join("password");
    fs::write(&file, PASSWORD)?;
    Ok(format!("password_file={}", file.display()))
}

fn new_folder() -> Result<TempDir> {
    let folder = tempfile::Builder::new().prefix("tallygrid-database-").tempdir()?;
    if folder.path().metadata()?.uid() == 0 {
        chown(folder.path(), Some(NOBODY), Some(NOBODY))?;
    }
    Ok(folder)
}

/// A command that runs in a folder, as its owner.
fn unprivileged(program: impl AsRef<Path>, folder: &Path) -> Result<Command> {
    let mut command = Command::new(program.as_ref());
    command.current_dir(folder);
    if folder.metadata()?.uid() == NOBODY {
        command.uid(NOBODY).gid(NOBODY);
    }
    Ok(command)
}
