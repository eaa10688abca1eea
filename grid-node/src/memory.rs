//! What the operating system says of this process's memory.

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

pub fn resident_bytes() -> Option<u64> {
    inspect(|_, process| process.map(Process::memory))
}

/// The machine's memory, or the cgroup's if that is less.
pub fn usable_bytes() -> Option<u64> {
    inspect(|system, process| {
        let cgroup = process.and_then(Process::cgroup_limits).or_else(|| system.cgroup_limits());
        let totals = cgroup.map(|limits| limits.total_memory).into_iter().chain([system.total_memory()]);
        totals.filter(|bytes| *bytes > 0).min()
    })
}

fn inspect(read: impl FnOnce(&System, Option<&Process>) -> Option<u64>) -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let only_memory = ProcessRefreshKind::nothing().without_tasks().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, only_memory);
    read(&system, system.process(pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resident_memory_is_in_bytes_and_within_what_is_usable() {
        let held = std::hint::black_box(vec![1_u8; 64 << 20]);
        assert!((held.len() as u64..usable_bytes().unwrap()).contains(&resident_bytes().unwrap()));
    }
}
