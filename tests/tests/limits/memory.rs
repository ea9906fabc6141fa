//! Limits on file size, address space, mappings, locked memory and pipe pages.

use btl::Buffer;
use btl::bootstrap::Job;
use btl::{Access, Node};
use rustix::mm::{MlockAllFlags, mlockall};
use rustix::pipe::{fcntl_setpipe_size, pipe};
use rustix::process::Resource;

use crate::rank::{Rank, assert_says, sm_and_tcp};
use crate::user::{self, ranks, set_hard, set_soft};

const MIB: usize = 1 << 20;

fn sysctl(name: &str) -> usize {
    let text = std::fs::read_to_string(format!("/proc/sys/{name}")).unwrap();
    text.trim().parse().unwrap()
}

#[test]
fn rings_shrink_to_fit_the_limit_on_file_size_and_a_longer_region_names_it() {
    ranks(2, |job| {
        set_hard(Resource::Fsize, MIB as u64);
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, 3 * MIB, "sm");
        rank.node.allocate_region(MIB, Access::READ).unwrap();
        let longer = rank.node.allocate_region(MIB + 1, Access::READ);
        assert_says(longer.unwrap_err(), "ulimit -f");
        rank.close();
    });
}

#[test]
fn a_limit_on_file_size_that_no_ring_fits_is_named_and_tcp_takes_over() {
    ranks(2, |job| {
        if job.rank() == 0 {
            set_hard(Resource::Fsize, 8192);
        }
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, MIB, "tcp");
        if job.rank() == 0 {
            assert_says(rank.warnings(), "ulimit -f");
        }
        rank.close();
    });
}

#[test]
fn limits_on_address_space_and_data_are_named() {
    ranks(1, |_| {
        for (resource, name) in [(Resource::Data, "ulimit -d"), (Resource::As, "ulimit -v")] {
            set_soft(resource, 512 << 20);
            let node = sm_and_tcp().param("btl.pool_size", "1g").open();
            assert_says(node.unwrap_err(), name);
        }
    });
}

/// Maps pages until that fails, and then does what would abort a process that had none left.
fn map_until_refused(len: usize) {
    let mut node = sm_and_tcp().open().unwrap();
    let memory = Buffer::shareable("filler", len).unwrap();
    let mut mappings = Vec::with_capacity(sysctl("vm/max_map_count"));
    mappings.extend(std::iter::from_fn(|| {
        Buffer::map(memory.file().unwrap(), len, true).ok()
    }));
    let error = node.allocate_region(len, Access::READ).unwrap_err();
    for part in ["vm.max_map_count", "ulimit -v"] {
        assert_says(&error, part);
    }
    std::thread::spawn(|| std::hint::black_box(vec![1u8; MIB]))
        .join()
        .unwrap();
    drop(mappings);
    node.allocate_region(len, Access::READ).unwrap();
}

#[test]
fn shared_memory_leaves_the_program_some_of_its_mappings() {
    // Some systems set it so high that memory would run out first.
    if sysctl("vm/max_map_count") <= 1 << 20 {
        ranks(1, |_| map_until_refused(4096));
    }
}

#[test]
fn shared_memory_leaves_the_program_some_of_its_address_space() {
    ranks(1, |_| {
        set_soft(Resource::As, 512 << 20);
        map_until_refused(64 << 10);
    });
}

#[test]
fn a_program_that_locks_all_its_memory_is_told_of_that_limit() {
    ranks(1, |_| {
        set_soft(Resource::Memlock, 64 << 10);
        let builder = sm_and_tcp();
        mlockall(MlockAllFlags::FUTURE).unwrap();
        let node = builder.open();
        rustix::mm::munlockall().unwrap();
        assert_says(node.unwrap_err(), "ulimit -l");
    });
}

#[test]
fn no_locked_memory_signal_queue_or_message_queue_is_needed_and_little_stack() {
    for transport in ["sm", "tcp"] {
        let limits = "--memlock=0 --sigpending=0 --msgqueue=0 --stack=262144";
        let line = format!("stress -n 3 --seconds 0.2 --btl {transport}");
        user::harness(limits, &line).success();
    }
}

#[test]
fn tcp_copies_long_messages_while_the_user_has_no_pipe_pages_left() {
    let pages = sysctl("fs/pipe-user-pages-soft");
    if !(1..=100_000).contains(&pages) {
        return;
    }
    ranks(2, |job| {
        let builder = Node::builder().with(btl_tcp::Tcp);
        let mut rank = Rank::join(job, builder.param("tcp.if_include", "lo"));
        let grown = |size| {
            pipe()
                .ok()
                .filter(|ends| fcntl_setpipe_size(&ends.1, size).is_ok())
        };
        let mut pipes = Vec::new();
        for size in [MIB, MIB / 8] {
            pipes.extend(std::iter::from_fn(|| grown(size)));
            job.barrier().unwrap();
        }
        let mut spliced = || {
            rank.swap(0..2, 4 * MIB, "tcp");
            job.barrier().unwrap();
            let counters = rank.node.transports().remove(0).counters;
            let mut counters = counters.into_iter();
            counters.any(|(name, bytes)| name == "zero_copy_bytes" && bytes > 0)
        };
        assert!(!spliced());
        drop(pipes);
        assert!(spliced());
        rank.close();
    });
}

/// Gathers 3 MiB while one rank has 2 MiB to spare.
fn gather_with_little_memory_at(cramped: usize) {
    ranks(48, |job| {
        let contribution = vec![1; Job::MAX_CONTRIBUTION];
        if job.rank() == cramped {
            let status = std::fs::read_to_string("/proc/self/status").unwrap();
            let mut after = status.split("VmData:").nth(1).unwrap().split_whitespace();
            let kib: u64 = after.next().unwrap().parse().unwrap();
            set_soft(Resource::Data, (kib + 2048) << 10);
        }
        let gathered = job.all_gather(&contribution);
        if cramped == 0 || job.rank() == cramped {
            assert_says(gathered.unwrap_err(), "ulimit -d");
        }
    });
}

#[test]
fn a_collective_too_large_for_rank_0_names_the_limit_on_every_rank() {
    gather_with_little_memory_at(0);
}

#[test]
fn a_collective_too_large_for_another_rank_names_the_limit_there() {
    gather_with_little_memory_at(1);
}
