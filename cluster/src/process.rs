//! One process of a cluster, known only by its folder, so that any later command can find it.
//!
//! The process holds a lock on its log for as long as it lives. A process id is only used while that lock is held, so
//! an id that has passed to another program is never signalled.

use std::fs::{self, File, TryLockError};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const TAIL_BYTES: u64 = 8 << 10;
const TAIL_LINES: usize = 5;

pub struct Process {
    pub folder: PathBuf,
}

impl Process {
    /// Unless `detached`, its standard input stays open for exactly as long as this program runs.
    pub fn spawn(&self, mut command: Command, detached: bool) -> Result<()> {
        fs::create_dir_all(&self.folder)?;
        let open_log = || File::options().create(true).append(true).open(self.log());
        let locked_log = open_log()?;
        locked_log.lock()?;
        let mut child = command
            .current_dir(&self.folder)
            .process_group(0) // Ctrl-C is for the command that the user ran
            .stdin(if detached { Stdio::null() } else { Stdio::piped() })
            .stdout(locked_log.try_clone()?)
            .stderr(locked_log)
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        if let Err(error) = fs::write(self.folder.join("pid"), child.id().to_string()) {
            child.kill()?;
            return Err(error).context("cannot record the process id");
        }
        let mut log = open_log()?;
        std::thread::spawn(move || {
            let _stdin = child.stdin.take();
            child.wait().and_then(|status| writeln!(log, "-- process {} ended: {status}", child.id()))
        });
        Ok(())
    }

    pub fn is_running(&self) -> bool {
        let Ok(log) = File::open(self.log()) else { return false };
        let is_held = matches!(log.try_lock_shared(), Err(TryLockError::WouldBlock));
        // Closing is not enough: a child that another thread is starting may have a copy of the descriptor.
        let _ = log.unlock();
        is_held
    }

    pub fn id(&self) -> Option<i32> {
        self.is_running()
            .then(|| fs::read_to_string(self.folder.join("pid")).ok()?.parse().ok().filter(|id| *id > 1))?
    }

    /// Does nothing if the process is not running.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        match self.id().map(|id| kill(Pid::from_raw(id), signal)) {
            None | Some(Ok(()) | Err(Errno::ESRCH)) => Ok(()),
            Some(Err(error)) => Err(error).with_context(|| format!("cannot send {signal}")),
        }
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub fn last_words(&self) -> Result<String> {
        let mut log = File::open(self.log())?;
        log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        let mut tail = Vec::new();
        log.read_to_end(&mut tail)?;
        let tail = String::from_utf8_lossy(&tail);
        let lines: Vec<&str> = tail.lines().collect();
        Ok(lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"))
    }
}
