//! The default of `memory_limit`.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The limit of this process's cgroup, or else the machine's memory.
pub(super) fn available_bytes() -> Option<u64> {
    let (mut system, pid) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
    let limits = system.process(pid).and_then(|it| it.cgroup_limits());
    Some(limits.map_or(system.total_memory(), |it| it.total_memory)).filter(|it| *it > 0)
}
