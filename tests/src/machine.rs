//! Faults of the machine under a process: its power, its disk and its clock. They need Linux, and no root.
//!
//! `kill -9` leaves the page cache intact, so it cannot show a missing fsync. Instead `machine.c` is preloaded into each
//! process and notes how long each file was when it was last synced, and what has been overwritten since. A power cut
//! puts that back and truncates the file. It does not undo renames or deletions.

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
            lost += undo_writes(&file, &self.folder.join(format!("{note}.undo")), random)?;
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

/// Puts back what a file's unsynced writes replaced, latest first, and now and then only for the later ones.
fn undo_writes(file: &File, note: &Path, random: &mut Rng) -> Result<u64> {
    let Ok(records) = fs::read(note) else { return Ok(0) };
    let (mut rest, mut replaced) = (&records[..], Vec::new());
    // The last record may be cut short, and its write was then never made.
    while let Some(([offset, length], after)) =
        rest.split_first_chunk::<16>().map(|(head, after)| (numbers(head), after))
        && let Some((bytes, after)) = after.split_at_checked(length as usize)
    {
        replaced.push((offset, bytes));
        rest = after;
    }
    let kept = if random.u8(..4) == 0 { random.usize(..=replaced.len()) } else { 0 };
    let (length, mut lost) = (file.metadata()?.len(), 0);
    for (offset, bytes) in replaced[kept..].iter().rev().filter(|(offset, bytes)| offset + bytes.len() as u64 <= length)
    {
        file.write_all_at(bytes, *offset)?;
        lost += bytes.len() as u64;
    }
    fs::remove_file(note)?;
    Ok(lost)
}

fn numbers(head: &[u8; 16]) -> [u64; 2] {
    std::array::from_fn(|at| u64::from_ne_bytes(head.as_chunks().0[at]))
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
    fn a_power_cut_undoes_what_was_overwritten_since_the_last_sync() {
        let folder = tempfile::tempdir().unwrap();
        let (machine, run) = machine(folder.path());
        let overwrite = |text, at| format!("printf {text} | dd of=data/a conv=notrunc bs=2 seek={at}");
        let [synced, first, second] = [overwrite("SA", 0), overwrite("xx", 1), overwrite("yyzz", 1)];
        run(&format!("printf safe >data/a && {synced} && sync data/a && {first} && {second}")).unwrap();
        assert_eq!(run("cat data/a").unwrap(), "SAyyzz");
        machine.lose_unsynced(&mut Rng::with_seed(1)).unwrap();
        assert_eq!(run("cat data/a").unwrap(), "SAfe");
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
