//! Shared memory between real processes, in the surroundings that containers and programs give it.

use std::collections::BTreeSet;
use std::time::Duration;

use btl::bootstrap::{Job, test_ranks};
use btl::help::Help;
use btl::snapshot::Awaited;
use btl::{Access, Buffer, Error, Event, Node, Peer, RegionKey, Status, Tag};
use btl_sm::Sm;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

const PATIENCE: Duration = Duration::from_secs(120);

fn two_ranks(body: impl FnOnce(&mut Job)) {
    test_ranks(2, PATIENCE, body).unwrap_or_else(|error| panic!("{error}"));
}

fn join(job: &mut Job, help: &Help) -> (Node, Peer) {
    let mut node = Node::builder().with(Sm).help(help.clone()).open().unwrap();
    let addresses = job.exchange(node.address()).unwrap();
    let peer = node.add_procs(&addresses).unwrap()[1 - job.rank()];
    node.connect(peer).unwrap();
    while !matches!(node.route(peer).unwrap().status, Status::Connected { .. }) {
        node.wait(Duration::from_millis(1), |_| {}).unwrap();
    }
    job.barrier_with(|| node.progress(|_| {}).map(drop))
        .unwrap();
    (node, peer)
}

/// Swaps a long message with the other rank, and checks it. The sender computes until the message
/// has come, if the receiver `can_read` its memory.
fn swap(job: &mut Job, node: &mut Node, peer: Peer, round: u64, can_read: [bool; 2]) {
    let message = |rank: usize| {
        let mut bytes = vec![0; 5 << 20];
        fastrand::Rng::with_seed(round * 2 + rank as u64).fill(&mut bytes);
        bytes
    };
    for sender in 0..2 {
        if job.rank() == sender {
            node.send_owned(peer, Tag::new(0), message(sender)).unwrap();
            if can_read[1 - sender] {
                job.barrier().unwrap();
            }
        }
        let mut done = false;
        while !done {
            node.wait(None, |event| match event {
                Event::Message(got) => done = got.data() == message(sender) || panic!("damaged"),
                Event::Completed(completion) => done = completion.result.map(|()| true).unwrap(),
                Event::Incoming(_) => {}
                other => panic!("{other:?}"),
            })
            .unwrap();
        }
        if job.rank() != sender && can_read[1 - sender] {
            job.barrier().unwrap();
        }
        job.barrier().unwrap();
    }
}

fn counter(node: &Node, wanted: &str) -> u64 {
    let counters = &node.transports()[0].counters;
    counters.iter().find(|it| it.0 == wanted).unwrap().1
}

fn single_copies(node: &Node) -> u64 {
    counter(node, "single_copies")
}

/// Makes a system call fail with `EPERM` in this thread, as a container's seccomp profile does.
fn forbid(call: libc::c_long) {
    let step = |code: u32, jt, jf, k| libc::sock_filter {
        code: code as u16,
        jt,
        jf,
        k,
    };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0),
        step(
            libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K,
            0,
            1,
            call as u32,
        ),
        step(
            libc::BPF_RET,
            0,
            0,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
        ),
        step(libc::BPF_RET, 0, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog {
        len: 4,
        filter: steps.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: `program` and its steps outlive the call, which copies them.
    let status = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(status, 0);
}

/// So that the tests mean the same where Yama is on.
fn allow_ptrace() {
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
}

#[test]
fn a_rank_that_may_not_read_its_peer_gets_copies_and_that_is_said_once() {
    two_ranks(|job| {
        allow_ptrace();
        if job.rank() == 0 {
            forbid(libc::SYS_process_vm_readv);
        }
        let shown = std::sync::mpsc::channel();
        let help = Help::callback(move |_| shown.0.send(()).unwrap());
        let (mut node, peer) = join(job, &help);
        (0..3).for_each(|round| swap(job, &mut node, peer, round, [false, true]));
        assert_eq!(single_copies(&node), [0, 3][job.rank()]);
        assert_eq!(shown.1.try_iter().count(), job.rank());
    });
}

#[test]
fn a_copy_that_is_forbidden_after_the_probe_goes_through_the_ring() {
    two_ranks(|job| {
        allow_ptrace();
        let (mut node, peer) = join(job, &Help::callback(|_| {}));
        swap(job, &mut node, peer, 0, [true; 2]);
        assert_eq!(single_copies(&node), 1);
        forbid(libc::SYS_process_vm_readv);

        // Several offers are out by the time that the first fetch fails.
        let message = |number: u8| vec![number; if number == 3 { 5 } else { 3 << 20 }];
        for sender in 0..2 {
            if job.rank() == sender {
                for number in 0..6 {
                    node.send_owned(peer, Tag::new(0), message(number)).unwrap();
                }
            }
            // The sender computes, so the receiver tries to read, and then asks for frames.
            let awaited = |node: &Node| {
                Some(
                    node.snapshot()
                        .peers
                        .iter()
                        .find_map(|it| it.oldest)?
                        .waits_for,
                )
            };
            while job.rank() != sender && awaited(&node) != Some(Awaited::Data) {
                node.wait(Duration::from_millis(1), |_| {}).unwrap();
            }
            job.barrier().unwrap();
            let mut done = 0;
            while done < 6 {
                node.wait(None, |event| match event {
                    Event::Message(got) => {
                        assert!(got.data() == message(done));
                        done += 1;
                    }
                    Event::Completed(completion) => done += completion.result.map(|()| 1).unwrap(),
                    Event::Incoming(_) => {}
                    other => panic!("{other:?}"),
                })
                .unwrap();
            }
            job.barrier().unwrap();
        }
    });
}

/// Rank 0 gets long parts of rank 1's published region until rank 1 has taken a piece of one.
fn get_with_help(job: &mut Job) {
    const LEN: usize = 24 << 20;
    allow_ptrace();
    let (mut node, peer) = join(job, &Help::callback(|_| {}));
    let mut bytes = vec![0; LEN];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    // SAFETY: the vector outlives the region, and nothing writes it.
    let memory = unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LEN, Access::READ, ()) };
    let region = node.register_region(memory, Access::READ).unwrap();
    let key = job.all_gather(&region.key().to_bytes()).unwrap().remove(1);
    let (key, mut random) = (
        RegionKey::from_bytes(&key).unwrap(),
        fastrand::Rng::with_seed(2),
    );
    let mut has_helped = false;
    while !has_helped {
        if job.rank() == 0 {
            let starts = [(); 4].map(|()| random.usize(..LEN - (1 << 20)));
            let ids = starts.map(|at| node.get(peer, &key, at as u64, vec![0; LEN - at]).unwrap());
            for (done, at) in node
                .wait_for_all(&ids, None, |_| {})
                .unwrap()
                .into_iter()
                .zip(starts)
            {
                assert!(*done.into_buffer().unwrap() == bytes[at..]);
            }
            node.send(peer, Tag::new(0), &[]).unwrap();
        }
        let mut is_over = job.rank() == 0;
        while !is_over {
            node.wait(None, |_| is_over = true).unwrap();
        }
        let helped = u8::from(counter(&node, "pieces_written") > 0);
        has_helped = job.all_gather(&[helped]).unwrap()[1] == [1];
    }
    node.close().unwrap();
}

#[test]
fn an_owner_that_polls_writes_a_part_of_a_long_get() {
    two_ranks(get_with_help);
}

#[test]
fn a_piece_that_the_owner_may_not_write_still_arrives() {
    two_ranks(|job| {
        forbid(libc::SYS_process_vm_writev);
        get_with_help(job);
    });
}

#[test]
fn a_forked_child_leaves_its_parents_connections_alone() {
    two_ranks(|job| {
        let (mut node, peer) = join(job, &Help::callback(|_| {}));
        swap(job, &mut node, peer, 0, [false; 2]);
        // SAFETY: the child only drops the node and exits, and this process has no other thread
        // that could hold the allocator's lock without glibc releasing it in the child.
        match unsafe { libc::fork() } {
            0 => {
                drop(node);
                // SAFETY: it ends the child without running the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }
            child => {
                let pid = rustix::process::Pid::from_raw(child);
                let (_, status) =
                    rustix::process::waitpid(pid, rustix::process::WaitOptions::empty())
                        .unwrap()
                        .unwrap();
                assert_eq!(status.exit_status(), Some(0));
            }
        }
        swap(job, &mut node, peer, 1, [false; 2]);

        let listing = std::process::Command::new("ls")
            .args(["-l", "/proc/self/fd"])
            .output()
            .unwrap();
        let inherited = String::from_utf8(listing.stdout).unwrap();
        assert!(inherited.contains("pipe:"), "{inherited}");
        for kind in ["btl-", "socket:", "anon_inode:"] {
            assert!(
                !inherited.contains(kind),
                "a spawned program has {inherited}"
            );
        }
    });
}

#[test]
fn closing_releases_every_descriptor_and_mapping_and_nothing_has_a_name() {
    two_ranks(|job| {
        let open = || -> BTreeSet<_> {
            let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
            entries
                .filter_map(|entry| entry.path().read_link().ok())
                .collect()
        };
        let mapped = || {
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let shared = maps
                .lines()
                .filter(|line| line.split(' ').nth(1) == Some("rw-s"));
            shared.map(str::to_owned).collect::<Vec<_>>()
        };
        job.barrier().unwrap();
        let before = open();
        let (mut node, peer) = join(job, &Help::callback(|_| {}));
        swap(job, &mut node, peer, 0, [false; 2]);

        // Memory with no name goes with its last user, however that ends.
        assert_eq!(mapped().len(), 4, "two rings and two bells");
        assert!(
            mapped().iter().all(|line| line.contains("/memfd:")),
            "{:?}",
            mapped()
        );
        job.barrier().unwrap();
        node.close().unwrap();
        assert_eq!(mapped(), [""; 0]);
        assert!(open().is_subset(&before), "{:?} after {before:?}", open());
    });
}

#[test]
fn a_put_into_the_mapped_region_of_a_dead_owner_is_not_confirmed() {
    two_ranks(|job| {
        let (mut node, peer) = join(job, &Help::callback(|_| {}));
        let region = node.allocate_region(8, Access::ALL).unwrap();
        let keys = job.all_gather(&region.key().to_bytes()).unwrap();
        let pids = job.all_gather(std::process::id().to_string().as_bytes());
        let pid = String::from_utf8(pids.unwrap().remove(1)).unwrap();
        if job.rank() == 1 {
            let mut is_asked = false;
            while !is_asked {
                node.wait(None, |_| is_asked = true).unwrap();
            }
            // The process ends with no goodbye.
            return std::mem::forget(node);
        }
        let key = RegionKey::from_bytes(&keys[1]).unwrap();
        let put_and_flush = |node: &mut Node| {
            node.put(peer, &key, 0, vec![1; 8])?;
            let (flush, mut result) = (node.flush(peer)?, None);
            while result.is_none() {
                node.wait(None, |event| match event {
                    Event::Completed(it) if it.id == flush => result = Some(it.result),
                    _ => {}
                })?;
            }
            result.unwrap()
        };
        put_and_flush(&mut node).unwrap();
        let exit = pidfd_open(
            Pid::from_raw(pid.parse().unwrap()).unwrap(),
            PidfdFlags::empty(),
        );
        node.send(peer, Tag::new(0), b"exit").unwrap();
        poll(&mut [PollFd::new(&exit.unwrap(), PollFlags::IN)], None).unwrap();
        let flushed = put_and_flush(&mut node);
        assert!(
            matches!(flushed, Err(Error::PeerLost { .. })),
            "{flushed:?}"
        );
    });
}
