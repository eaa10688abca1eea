//! Faults of the machine under a process: its power, its disk and its clock. They need Linux, and no root.
//!
//! `kill -9` leaves the page cache intact, so it cannot show a missing fsync. Instead `machine.c` is preloaded into each
//! process and notes how long each file was when it was last synced, and a power cut truncates the files to that. This
//! fits RocksDB, which only appends. It does not undo renames, deletions or writes in place.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use tallygrid_cluster::Cluster;

/// Where each field of `struct controls` starts.
const DISK_IS_FULL: u64 = 0;
const CLOCK_SKEW_SECONDS: u64 = 8;

/// Compiles the library to preload, into a folder.
pub fn build_preload(folder: &Path) -> Result<PathBuf> {
    ensure!(cfg!(target_os = "linux"), "faults of power, disk and clock need Linux");
    let (source, library) = (folder.join("machine.c"), folder.join("machine.so"));
    fs::write(&source, include_str!("machine.c"))?;
    let compiled =
        Command::new("cc").args(["-O2", "-shared", "-fPIC", "-o"]).args([&library, &source]).arg("-ldl").status();
    ensure!(compiled.context("cannot run cc")?.success(), "cannot compile {}", source.display());
    Ok(library)
}

/// The machine of one process.
pub struct Machine {
    folder: PathBuf,
    data: PathBuf,
}

impl Machine {
    pub fn of(cluster: &Cluster, number: u32) -> Self {
        Self { folder: cluster.process_folder(number), data: cluster.data_folder(number) }
    }

    pub fn set_disk_full(&self, is_full: bool) -> Result<()> {
        self.control(DISK_IS_FULL, is_full.into())
    }

    /// Moves the wall clock at once.
    pub fn set_clock_skew(&self, seconds: i64) -> Result<()> {
        self.control(CLOCK_SKEW_SECONDS, seconds)
    }

    /// Takes from a killed process's files what it had not synced, and returns how many bytes that was. Now and then a
    /// part of a file's tail survives, as a torn write.
    pub fn lose_unsynced(&self, random: &mut Rng) -> Result<u64> {
        let mut lost = 0;
        for path in files_in(&self.data)? {
            let file = File::options().write(true).open(path)?;
            let status = file.metadata()?;
            let born = status.created().context("this file system keeps no birth times")?.duration_since(UNIX_EPOCH)?;
            let note = format!("synced/{}-{}-{}", status.ino(), born.as_secs(), born.subsec_nanos());
            let synced = fs::metadata(self.folder.join(note)).map_or(0, |note| note.len());
            if synced < status.len() {
                let kept = if random.u8(..4) == 0 { random.u64(synced..status.len()) } else { synced };
                file.set_len(kept)?;
                lost += status.len() - kept;
            }
        }
        Ok(lost)
    }

    /// Truncates, corrupts or deletes one file of a killed process, and says what it did.
    pub fn damage_a_file(&self, random: &mut Rng) -> Result<String> {
        let mut files = files_in(&self.data)?;
        // RocksDB needs none of these.
        let is_diary = |path: &PathBuf| {
            ["LOG", "OPTIONS", "IDENTITY"]
                .iter()
                .any(|name| path.file_name().is_some_and(|file| file.to_string_lossy().starts_with(name)))
        };
        files.retain(|path| !is_diary(path) && path.metadata().is_ok_and(|status| status.len() > 0));
        let path = random.choice(&files).context("the node has no files")?;
        let file = File::options().read(true).write(true).open(path)?;
        let (at, name) = (random.u64(..file.metadata()?.len()), path.strip_prefix(&self.data)?.display());
        Ok(match random.u8(..5) {
            0 => fs::remove_file(path).map(|()| format!("deleted {name}"))?,
            1 | 2 => file.set_len(at).map(|()| format!("cut {name} to {at} bytes"))?,
            _ => {
                let mut byte = [0];
                file.read_exact_at(&mut byte, at)?;
                file.write_all_at(&[byte[0] ^ (1 << random.u8(..8))], at)?;
                format!("flipped a bit in byte {at} of {name}")
            }
        })
    }

    fn control(&self, field: u64, value: i64) -> Result<()> {
        let controls = File::options().write(true).open(self.folder.join("controls"));
        Ok(controls.context("the process has not loaded machine.so")?.write_all_at(&value.to_ne_bytes(), field)?)
    }
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten() {
        let path = entry?.path();
        if path.is_dir() { files.extend(files_in(&path)?) } else { files.push(path) }
    }
    files.sort();
    Ok(files)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    /// A machine, and a way to run a shell script on it that returns what the script printed if it succeeded.
    fn machine(folder: &Path) -> (Machine, impl Fn(&str) -> Option<String>) {
        let library = build_preload(folder).unwrap();
        let run = move |script: &str| {
            let output = Command::new("sh")
                .args(["-c", script])
                .current_dir(folder)
                .env("LD_PRELOAD", &library)
                .output()
                .unwrap();
            output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
        };
        run("mkdir data").unwrap();
        (Machine { folder: folder.into(), data: folder.join("data") }, run)
    }

    #[test]
    fn a_power_cut_keeps_what_was_synced_even_after_a_rename() {
        let folder = tempfile::tempdir().unwrap();
        let (machine, run) = machine(folder.path());
        run("printf safe >data/a && sync data/a && printf x >>data/a && mv data/a data/b && printf y >data/c").unwrap();
        assert_eq!(machine.lose_unsynced(&mut Rng::with_seed(1)).unwrap(), 2);
        assert_eq!(run("cat data/b data/c").unwrap(), "safe");
    }

    #[test]
    fn the_clock_moves_and_the_disk_fills() {
        let folder = tempfile::tempdir().unwrap();
        let (machine, run) = machine(folder.path());
        let year = || run("date +%Y").unwrap().trim().parse::<i64>().unwrap();
        let this_year = year();
        machine.set_clock_skew(10 * 366 * 86_400).unwrap();
        assert!(year() >= this_year + 10);

        let fill = "echo some bytes | cp /dev/stdin data/a";
        machine.set_disk_full(true).unwrap();
        assert_eq!(run(fill), None);
        machine.set_disk_full(false).unwrap();
        assert!(run(fill).is_some());
    }
}
