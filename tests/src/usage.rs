//! What a process holds, and how much more of it counts as a leak.

use std::fmt;
use std::fs;
use std::process::Command;

use serde::{Deserialize, Serialize};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// The memory, descriptors and device objects of a process.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Usage {
    heap_kib: usize,
    resident_kib: usize,
    descriptors: usize,
    mappings: usize,
    rdma_objects: usize,
}

impl Usage {
    /// The staging pool and receive buffers become resident as traffic first touches them.
    const RESIDENT_SLACK_KIB: usize = 8 << 10;
    /// The C library keeps arenas and the stacks of ended threads.
    const MAPPING_SLACK: usize = 12;

    /// With `rdma` it counts the objects on devices too, of which there must be some.
    pub fn of_this_process(rdma: bool) -> Result<Self> {
        // SAFETY: both calls take no pointer, and lock the allocator themselves.
        let heap = unsafe {
            libc::malloc_trim(0);
            libc::mallinfo2()
        };
        let pages = fs::read_to_string("/proc/self/statm")?;
        let pages: usize = pages.split(' ').nth(1).ok_or("a short statm")?.parse()?;
        Ok(Self {
            heap_kib: (heap.uordblks + heap.hblkhd) >> 10,
            resident_kib: (pages * rustix::param::page_size()) >> 10,
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            mappings: fs::read_to_string("/proc/self/maps")?.lines().count(),
            rdma_objects: if rdma { rdma_objects()? } else { 0 },
        })
    }

    /// `nodes` is how many the process has. The tables of each keep the size of their busiest
    /// moment, for which there is `heap_slack_kib`.
    pub fn has_outgrown(&self, before: &Self, (nodes, heap_slack_kib): (usize, usize)) -> bool {
        self.heap_kib > before.heap_kib + nodes * heap_slack_kib
            || self.resident_kib > before.resident_kib + nodes * Self::RESIDENT_SLACK_KIB
            || self.descriptors > before.descriptors
            || self.mappings > before.mappings + Self::MAPPING_SLACK
            || self.rdma_objects > before.rdma_objects
    }
}

/// As the kernel counts them.
fn rdma_objects() -> Result<usize> {
    let (owner, mut count) = (format!(" pid {} ", std::process::id()), 0);
    for kind in ["pd", "mr", "cq", "qp", "srq", "cm_id"] {
        let output = Command::new("rdma")
            .args(["resource", "show", kind])
            .output()?;
        count += String::from_utf8(output.stdout)?.matches(&owner).count();
    }
    match count {
        0 => Err("`rdma resource show` lists nothing of this process".into()),
        count => Ok(count),
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "heap {} KiB, resident {} KiB, {} descriptors, {} mappings, {} RDMA objects",
            self.heap_kib, self.resident_kib, self.descriptors, self.mappings, self.rdma_objects
        )
    }
}
