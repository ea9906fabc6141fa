//! The caller's own memory: what is copied, what other processes see, and what is left behind.

mod copies;

use std::time::{Duration, Instant};

use btl::bootstrap::{Job, test_ranks};
use btl::shared::SharedNode;
use btl::{Access, Buffer, Error, Event, Node, Peer, Tag};
use btl_tests::{PATIENCE, eventually};
use rustix::process::{Pid, Signal, kill_process};

const TAG: Tag = Tag::new(1);

fn open(transport: &str) -> Node {
    let builder = Node::builder()
        .with(btl_loopback::Loopback)
        .with(btl_sm::Sm)
        .with(btl_tcp::Tcp);
    let builder = builder
        .param("tcp.if_include", "lo")
        .param("sm.allow_ptrace", true);
    builder.param("btl.transports", transport).open().unwrap()
}

/// A node of each of two ranks, and its connected peer.
fn join(job: &mut Job, transport: &str) -> (Node, Peer) {
    let mut node = open(transport);
    let peer = node
        .add_procs(&job.exchange(node.address()).unwrap())
        .unwrap()[1 - job.rank()];
    let word = &mut [0];
    let greeted = node.scope(PATIENCE, |scope| {
        scope.receive(peer, TAG, word)?;
        scope.send(peer, TAG, &[1])
    });
    greeted.unwrap();
    job.barrier().unwrap();
    (node, peer)
}

fn in_ranks(count: usize, rank: impl Fn(&mut Job)) {
    test_ranks(count, PATIENCE, rank).unwrap_or_else(|error| panic!("{error}"));
}

/// How many lines of this process's memory map have `name`, and how many of those are writable.
fn mappings(name: &str) -> (usize, usize) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let named = maps.lines().filter(|line| line.contains(name));
    (
        named.clone().count(),
        named.filter(|line| line.contains(" rw")).count(),
    )
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn peak_resident_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))
        .unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[test]
fn the_table_of_copies_is_true() {
    for transport in ["loopback", "sm", "tcp"] {
        copies::check_table(transport, &|| open(transport));
    }
}

#[test]
fn a_borrowed_message_is_not_copied_by_its_sender() {
    const LEN: usize = 256 << 20;
    in_ranks(2, |job| {
        let mut data = vec![job.rank() as u8 + 1; LEN];
        for transport in ["sm", "tcp"] {
            let (mut node, peer) = join(job, transport);
            let before = peak_resident_bytes();
            let sent = node.scope(PATIENCE, |scope| match job.rank() {
                0 => scope.send(peer, TAG, &data),
                _ => scope.receive(peer, TAG, &mut data),
            });
            sent.unwrap();
            assert!(peak_resident_bytes() < before + LEN / 8, "{transport}");
            assert!(data.iter().step_by(4001).all(|&byte| byte == 1));
        }
    });
}

#[test]
fn a_peer_maps_a_buffer_once_read_only_and_until_it_is_dropped() {
    // More notes than the socket between the two holds.
    const BUFFERS: usize = 600;
    in_ranks(2, |job| {
        let (mut node, peer) = join(job, "sm");
        let mut buffers = Vec::new();
        for number in 0..2 * BUFFERS + 1 {
            if job.rank() == 1 {
                let landing = &mut vec![0; 20_000];
                node.scope(PATIENCE, |scope| scope.receive(peer, TAG, landing))
                    .unwrap();
                continue;
            }
            let buffer = match number {
                0 => Buffer::register(vec![0; 20_000]),
                _ if number % 2 == 1 => Buffer::allocate(20_000).unwrap(),
                _ => buffers.pop().unwrap(),
            };
            let id = node.send_owned(peer, TAG, buffer).unwrap();
            buffers.push(
                node.wait_for(id, PATIENCE, |_| {})
                    .unwrap()
                    .into_buffer()
                    .unwrap(),
            );
        }
        assert_eq!(
            mappings("btl-buffer"),
            (BUFFERS, BUFFERS * (1 - job.rank()))
        );
        job.barrier().unwrap();
        drop(buffers);
        job.barrier().unwrap();
        let node = SharedNode::new(node).unwrap();
        eventually("the buffers are unmapped", || mappings("btl-buffer").0 == 0);
        job.barrier().unwrap();
        drop(node);
    });
}

/// Only root can become another user. Anyone else checks that its own user does map the buffer.
#[test]
fn a_process_of_another_user_is_not_given_the_buffer() {
    in_ranks(2, |job| {
        let is_other = rustix::process::geteuid().is_root();
        if is_other && job.rank() == 1 {
            // SAFETY: the call takes no pointer.
            assert_eq!(unsafe { libc::setuid(65534) }, 0);
        }
        let (mut node, peer) = join(job, "sm");
        if job.rank() == 0 {
            let id = node
                .send_owned(peer, TAG, Buffer::allocate(1 << 20).unwrap())
                .unwrap();
            let _buffer = node
                .wait_for(id, PATIENCE, |_| {})
                .unwrap()
                .into_buffer()
                .unwrap();
            return job.barrier().unwrap();
        }
        let landing = &mut vec![1; 1 << 20];
        node.scope(PATIENCE, |scope| scope.receive(peer, TAG, landing))
            .unwrap();
        assert_eq!(
            (mappings("btl-buffer").0, landing[9]),
            (usize::from(!is_other), 0)
        );
        job.barrier().unwrap();
    });
}

#[test]
fn a_forked_child_does_not_write_its_parents_buffer() {
    in_ranks(1, |_| {
        let mut buffer = Buffer::allocate(8).unwrap();
        // SAFETY: the child only allocates, and the allocator is prepared for a fork.
        let child = unsafe { libc::fork() };
        if child == 0 {
            buffer[0] = 1;
            // SAFETY: it runs none of the parent's destructors.
            unsafe { libc::_exit(buffer[0].into()) };
        }
        let options = rustix::process::WaitOptions::empty();
        let (_, status) = rustix::process::waitpid(Pid::from_raw(child), options)
            .unwrap()
            .unwrap();
        assert_eq!((status.exit_status(), buffer[0]), (Some(1), 0));
    });
}

/// The receiver is stopped in the middle of the message, and goes on after the borrow has ended.
#[test]
fn a_read_that_outlives_the_borrow_is_not_delivered() {
    const LEN: usize = 128 << 20;
    in_ranks(2, |job| {
        let mut data = vec![1; LEN];
        for transport in ["sm", "tcp"] {
            let (mut node, peer) = join(job, transport);
            let pids = job.all_gather(&std::process::id().to_le_bytes()).unwrap();
            let receiver =
                Pid::from_raw(i32::from_le_bytes(pids[1][..].try_into().unwrap())).unwrap();
            if job.rank() == 0 {
                data.fill(1);
                let outcome = node.scope(Duration::from_millis(50), |scope| {
                    scope.send(peer, TAG, &data)?;
                    job.barrier_with(|| scope.progress())?;
                    std::thread::sleep(Duration::from_millis(2));
                    kill_process(receiver, Signal::STOP).unwrap();
                    Ok(())
                });
                data.fill(2);
                kill_process(receiver, Signal::CONT).unwrap();
                assert!(
                    matches!(outcome, Ok(_) | Err(Error::TimedOut { .. })),
                    "{outcome:?}"
                );
            } else {
                let (mut landing, mut kept) = (Some(vec![0; LEN]), None);
                let mut handler = |event: Event<'_>| match event {
                    Event::Incoming(incoming) => incoming.land_in(landing.take().unwrap()),
                    Event::Message(message) => kept = Some(message.into_vec()),
                    Event::Dropped { buffer, .. } => kept = buffer.map(Buffer::into_vec),
                    _ => {}
                };
                node.wait(PATIENCE, &mut handler).unwrap();
                job.barrier().unwrap();
                while node.snapshot().peers[1 - job.rank()].operations > 0 {
                    node.wait(PATIENCE, &mut handler).unwrap();
                }
                assert!(!kept.unwrap().contains(&2), "{transport}");
            }
            job.barrier().unwrap();
            node.abandon();
        }
    });
}

#[test]
fn dropped_regions_are_released_whether_or_not_the_node_is_driven() {
    in_ranks(1, |_| {
        let mut node = open("sm");
        drop(node.allocate_region(8, Access::ALL).unwrap());
        let before = descriptors();
        (0..2000).for_each(|_| drop(node.allocate_region(8, Access::ALL).unwrap()));
        assert_eq!(descriptors(), before);

        let node = SharedNode::new(node).unwrap();
        let regions =
            Vec::from_iter((0..10).map(|_| node.allocate_region(8, Access::ALL).unwrap()));
        std::thread::sleep(Duration::from_millis(20));
        drop(regions);
        eventually("an idle node has released them", || {
            mappings("btl-region").0 == 0
        });
    });
}

/// Their revocations are more than a peer's queue of answers may hold.
#[test]
fn dropping_a_great_many_regions_loses_nobody() {
    let [mut owner, mut reader] = ["loopback"; 2].map(open);
    owner.add_procs(&[reader.address().clone()]).unwrap();
    let peer = reader.add_procs(&[owner.address().clone()]).unwrap()[0];
    let mut read = |owner: &mut Node| {
        let region = owner.register_region(vec![7; 8], Access::READ).unwrap();
        reader.get(peer, &region.key(), 0, vec![0; 8]).unwrap();
        let (start, mut done) = (Instant::now(), false);
        while !done && start.elapsed() < PATIENCE {
            owner.progress(|event| panic!("{event:?}")).unwrap();
            let handler = |event: Event<'_>| match event {
                Event::Completed(get) => done = *get.into_buffer().unwrap() == [7; 8],
                event => panic!("{event:?}"),
            };
            reader.progress(handler).unwrap();
        }
        done.then_some(region).unwrap()
    };
    drop(Vec::from_iter((0..200_000).map(|_| read(&mut owner))));
    (0..10).for_each(|_| drop(read(&mut owner)));
    assert_eq!(owner.snapshot().peers[0].operations, 0);
    [owner, reader].into_iter().for_each(Node::abandon);
}

#[test]
fn completions_that_scopes_keep_count_as_uncollected() {
    let mut node = open("loopback");
    let peer = node.add_procs(&[node.address().clone()]).unwrap()[0];
    let step = |node: &mut Node| {
        node.send_owned(peer, TAG, vec![1])?;
        let word = &mut [0];
        node.scope(PATIENCE, |scope| scope.receive(peer, TAG, word))
    };
    let refused = (0..20_000).find_map(|number| {
        step(&mut node)
            .err()
            .map(|it| (number, it.is_would_block()))
    });
    assert_eq!(refused, Some((16_384, true)));
    node.progress(|_| {}).unwrap();
    step(&mut node).unwrap();
}

#[test]
fn a_node_reaches_itself_over_sm_with_no_socket() {
    in_ranks(1, |_| {
        let mut node = open("sm,tcp");
        let (before, own) = (descriptors(), node.address().clone());
        let peer = node.add_procs(&[own]).unwrap()[0];
        for len in [0, 5, 100_000, 5 << 20] {
            let (data, mut back) = (Vec::from_iter((0..len).map(|at| at as u8)), vec![0; len]);
            let sent = node.scope(PATIENCE, |scope| {
                scope.send(peer, TAG, &data)?;
                scope.receive(peer, TAG, &mut back)
            });
            assert!(sent.unwrap()[0].len == len && back == data);
        }
        assert_eq!(
            (node.route(peer).unwrap().transport, descriptors()),
            (Some("sm"), before)
        );
        let region = node.allocate_region(8, Access::ALL).unwrap();
        let id = node.fetch_add(peer, &region.key(), 0, 3).unwrap();
        node.wait_for(id, PATIENCE, |_| {}).unwrap().result.unwrap();
        node.send(peer, TAG, b"last").unwrap();
        let mut messages = 0;
        node.close_with(|event| messages += usize::from(matches!(event, Event::Message(_))))
            .unwrap();
        assert_eq!((region.load(0).unwrap(), messages), (3, 1));
    });
}
