//! The parameters of shared memory.

use btl::params::{Declaration, Param, Params};
use rustix::process::{Resource, getrlimit};

use crate::ring::RingSize;

static RING_SIZE: Param<usize> = Param::size(
    "sm.ring_size",
    "2m",
    RingSize::MIN..=RingSize::MAX,
    "The largest ring in which one peer's messages arrive, rounded down to a power of two. \
     One larger than a core's own cache streams long messages about twice as fast.",
);

static RING_BUDGET: Param<usize> = Param::size(
    "sm.ring_budget",
    "4m",
    0..=1 << 40,
    "With many peers on the host, new rings are made smaller so that together they stay near \
     this size. None is smaller than 16 KiB.",
);

static BATCH_SIZE: Param<usize> = Param::size(
    "sm.batch_size",
    "16k",
    0..=16 << 10,
    "How many bytes of short messages are gathered into one frame inside a batching scope; 0 gathers \
     none.",
);

static SINGLE_COPY: Param<bool> = Param::flag(
    "sm.single_copy",
    "true",
    "Copy long messages straight between processes with process_vm_readv and process_vm_writev, \
     where the kernel allows it.",
);

static SINGLE_COPY_FROM: Param<usize> = Param::size(
    "sm.single_copy_from",
    "256k",
    0..=1 << 46,
    "The shortest message that its receiver can read straight from the sender's memory.",
);

static ALLOW_PTRACE: Param<bool> = Param::flag(
    "sm.allow_ptrace",
    "false",
    "Lift Yama's restriction on this process, so that single copy works where ptrace_scope is 1. \
     Any process of the same user can then read and change its memory, keys included.",
);

static ALLOW_OTHER_USERS: Param<bool> = Param::flag(
    "sm.allow_other_users",
    "false",
    "Let clients of other users reach this node's services through shared memory. They can then \
     change their messages while those are read, and delay the node's wake-ups.",
);

pub(crate) static PARAMS: &[&dyn Declaration] = &[
    &RING_SIZE,
    &RING_BUDGET,
    &BATCH_SIZE,
    &SINGLE_COPY,
    &SINGLE_COPY_FROM,
    &ALLOW_PTRACE,
    &ALLOW_OTHER_USERS,
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    ring_size: usize,
    ring_budget: usize,
    pub(crate) batch_size: usize,
    /// `None` if single copy is turned off.
    pub(crate) single_copy_from: Option<usize>,
    pub(crate) allow_ptrace: bool,
    pub(crate) allow_other_users: bool,
}

impl Config {
    pub(crate) fn new(params: &Params) -> Self {
        // A ring lies in a file of less than twice its size.
        let file_limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        Self {
            ring_size: (params.get(&RING_SIZE) as u64).min(file_limit / 2) as usize,
            ring_budget: params.get(&RING_BUDGET),
            batch_size: params.get(&BATCH_SIZE),
            single_copy_from: params
                .get(&SINGLE_COPY)
                .then(|| params.get(&SINGLE_COPY_FROM)),
            allow_ptrace: params.get(&ALLOW_PTRACE),
            allow_other_users: params.get(&ALLOW_OTHER_USERS),
        }
    }

    /// The size of a new ring in a node that holds this many peers.
    pub(crate) fn ring_size(&self, peers: usize) -> RingSize {
        RingSize::at_most(self.ring_size.min(self.ring_budget / peers.max(1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_shrink_as_peers_grow() {
        let config = Config::new(&Params::default());
        let sizes = [1, 3, 17, 63, 1000].map(|peers| config.ring_size(peers).bytes() >> 10);
        assert_eq!(sizes, [2048, 1024, 128, 64, 16]);
    }
}
