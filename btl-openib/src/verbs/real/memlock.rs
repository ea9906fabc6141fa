//! The locked-memory limit, to which the kernel holds all that a process pins.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// The bytes that this process may pin, if they are limited.
pub fn locked_memory_limit() -> Option<u64> {
    getrlimit(Resource::Memlock)
        .current
        .filter(|_| !is_exempt())
}

/// CAP_IPC_LOCK lifts the limit, but not for the root of a container with users of its own.
fn is_exempt() -> bool {
    let has_every_user = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && std::fs::read_to_string("/proc/self/uid_map").map_or(true, has_every_user)
}

pub(super) fn lockable() -> Option<u64> {
    Some(locked_memory_limit()?.saturating_sub(pinned().unwrap_or(0)))
}

fn pinned() -> Option<u64> {
    let status = std::fs::read("/proc/self/status").ok()?;
    let status = String::from_utf8_lossy(&status);
    let line = status.lines().find_map(|it| it.strip_prefix("VmPin:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}
