//! Forks, panics and signals, on every transport between processes.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use btl::bootstrap::{BootstrapError, Job, Rendezvous, test_ranks};
use btl::shared::{Delivery, SharedNode};
use btl::{Access, Error, Event, Node, Peer, Tag};
use btl_tests::{HandJob, PATIENCE};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::open;

const TAG: Tag = Tag::new(1);

/// Forks a child that runs `body` and exits. Only for a process that runs one test.
pub(crate) fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: the child runs test code and exits, and glibc's allocator works after a fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: the call has no preconditions. It ends a child that hangs.
        unsafe { libc::alarm(PATIENCE.as_secs() as u32) };
        std::process::exit(catch_unwind(AssertUnwindSafe(body)).is_err().into());
    }
    Pid::from_raw(child).unwrap()
}

pub(crate) fn exit_status(child: Pid) -> Option<i32> {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    status.exit_status()
}

fn meet(job: &mut Job, node: &mut Node) -> Peer {
    let peers = node.add_procs(&job.exchange(node.address()).unwrap());
    peers.unwrap()[1 - job.rank()]
}

/// Sends `data`, and returns the peer's next message.
fn swap(node: &mut Node, peer: Peer, data: Vec<u8>) -> Vec<u8> {
    node.send_owned(peer, TAG, data).unwrap();
    let (mut theirs, mut is_sent) = (None, false);
    while theirs.is_none() || !is_sent {
        let handler = |event: Event<'_>| match event {
            Event::Message(message) => theirs = Some(message.into_vec()),
            Event::Completed(done) => is_sent = done.result.is_ok(),
            Event::Lost { error, .. } => panic!("{error}"),
            _ => {}
        };
        node.wait(None, handler).unwrap();
    }
    theirs.unwrap()
}

pub(crate) fn a_forked_child_is_refused_and_its_parent_goes_on(transport: &str) {
    test_ranks(2, PATIENCE, |job| {
        let mut node = open(transport);
        let peer = meet(job, &mut node);
        let mut region = node.allocate_region(8, Access::ALL).unwrap();
        swap(&mut node, peer, vec![0]);
        job.barrier().unwrap();
        let child = fork(|| {
            let (key, address) = (region.key(), node.address().clone());
            let calls = [
                node.send(peer, TAG, b"child"),
                node.batch(|node| node.send(peer, TAG, b"child")),
                (node.send_owned(peer, TAG, vec![1; 1 << 20]).map(drop)).map_err(Error::from),
                (node.get(peer, &key, 0, vec![0; 8]).map(drop)).map_err(Error::from),
                node.flush(peer).map(drop),
                node.progress(|_| {}).map(drop),
                node.wait(None, |_| {}).map(drop),
                node.wait_sent(peer, None, |_| {}).map(drop),
                node.add_procs(&[address]).map(drop),
                node.connect(peer),
                node.throttle(peer, true),
                node.del_procs(&[peer]),
                node.abort(peer),
                node.allocate_region(8, Access::ALL).map(drop),
                region.write(0, b"changed!"),
            ];
            for (index, call) in calls.iter().enumerate() {
                assert!(matches!(call, Err(Error::Forked)), "{index}: {call:?}");
            }
            assert!(!node.arm());
            assert!(matches!(job.barrier(), Err(BootstrapError::Forked)));
        });
        assert_eq!(exit_status(child), Some(0));
        assert_eq!(region.load(0).unwrap(), 0);
        assert!(swap(&mut node, peer, vec![9; 1 << 20]) == [9; 1 << 20]);
        job.barrier().unwrap();

        let node = SharedNode::new(node).unwrap();
        let mut stream = node.stream(peer, 0).unwrap();
        let child = fork(|| {
            assert!(matches!(node.recv(), Err(Error::Forked)));
            assert!(matches!(node.send(peer, TAG, b""), Err(Error::Forked)));
            assert!(matches!(node.close(), Err(Error::Forked)));
            assert!(stream.read(&mut [0]).is_err() && stream.write(b"x").is_err());
        });
        assert_eq!(exit_status(child), Some(0));
        stream.write_all(b"!").unwrap();
        stream.read_exact(&mut [0]).unwrap();
        job.barrier().unwrap();
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

pub(crate) fn a_child_that_is_forked_in_a_handler_takes_no_message(transport: &str) {
    test_ranks(2, PATIENCE, |job| {
        let mut node = open(transport);
        let peer = meet(job, &mut node);
        swap(&mut node, peer, vec![0]);
        job.barrier().unwrap();
        (0..5).for_each(|number| node.send(peer, TAG, &[number]).unwrap());
        let (mut heard, parent) = (Vec::new(), std::process::id());
        let mut handler = |event: Event<'_>| {
            let Event::Message(message) = event else {
                return;
            };
            heard.push(message.data()[0]);
            // SAFETY: the child only returns from the handler and exits.
            match unsafe { libc::fork() } {
                0 => assert!(matches!(message.reply(TAG, &[9]), Err(Error::Forked))),
                child => assert_eq!(exit_status(Pid::from_raw(child).unwrap()), Some(42)),
            }
        };
        for _ in 0..5 {
            let waited = catch_unwind(AssertUnwindSafe(|| {
                node.wait(Duration::from_millis(500), &mut handler)
            }));
            if std::process::id() != parent {
                let text = waited.err().and_then(|it| it.downcast::<&str>().ok());
                std::process::exit(if text.is_some_and(|it| it.contains("forked")) {
                    42
                } else {
                    1
                });
            }
            if node.traffic(peer).unwrap().messages_received == 6 {
                break;
            }
        }
        while heard.len() < 5 {
            node.wait(None, |event| {
                if let Event::Message(it) = event {
                    heard.push(it.data()[0])
                }
            })
            .unwrap();
        }
        assert_eq!(heard, [0, 1, 2, 3, 4]);
        job.barrier().unwrap();
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

/// The worker's child lives until this test ends, and calls nothing.
pub(crate) fn a_child_does_not_keep_its_dead_parents_connections_alive(transport: &str) {
    test_ranks(1, PATIENCE, |_| {
        let port = HandJob::new(2);
        let join = |rank| {
            Rendezvous::new(rank, 2, port.root().to_string(), "key")
                .join()
                .unwrap()
        };
        let (test_end, mut child_end) = UnixStream::pair().unwrap();
        let mut test_end = Some(test_end);
        let worker = fork(|| {
            test_end = None;
            let (mut job, mut node) = (join(1), open(transport));
            let peer = meet(&mut job, &mut node);
            swap(&mut node, peer, vec![0]);
            job.barrier().unwrap();
            fork(|| drop(child_end.read(&mut [0])));
            std::process::exit(3);
        });
        let (mut job, mut node) = (join(0), open(transport));
        let peer = meet(&mut job, &mut node);
        swap(&mut node, peer, vec![0]);
        job.barrier().unwrap();
        assert_eq!(exit_status(worker), Some(3));
        let mut is_lost = false;
        while !is_lost {
            let handler = |event: Event<'_>| is_lost |= matches!(event, Event::Lost { .. });
            assert!(node.wait(PATIENCE / 2, handler).unwrap() > 0);
        }
        job.set_timeout(PATIENCE / 4);
        assert!(matches!(
            job.barrier(),
            Err(BootstrapError::RankLost { .. })
        ));
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

pub(crate) fn a_worker_that_panics_in_mid_stream_is_lost(transport: &str) {
    test_ranks(2, PATIENCE, |job| {
        let mut node = open(transport);
        let peer = meet(job, &mut node);
        let node = SharedNode::new(node).unwrap();
        let mut stream = node.stream(peer, 0).unwrap();
        if job.rank() == 1 {
            let work = move || {
                let (_node, mut stream) = (node, stream);
                stream.write_all(b"first half").unwrap();
                stream.read_exact(&mut [0]).unwrap();
                panic!("a bug in the worker");
            };
            return assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
        }
        stream.read_exact(&mut [0; 10]).unwrap();
        stream.write_all(&[1]).unwrap();
        let rest = stream.read_to_end(&mut Vec::new());
        assert_eq!(rest.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert!(matches!(node.recv(), Ok(Delivery::Lost { .. })));
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

/// Panics unless every thread that has started since `before` was listed blocks the usual signals.
pub(crate) fn assert_new_threads_block_signals(before: &[String]) -> usize {
    let new: Vec<_> = threads()
        .into_iter()
        .filter(|it| !before.contains(it))
        .collect();
    for thread in &new {
        let status = std::fs::read_to_string(format!("{thread}/status")).unwrap();
        let mask = status
            .lines()
            .find_map(|line| line.strip_prefix("SigBlk:\t"));
        let mask = u64::from_str_radix(mask.unwrap(), 16).unwrap();
        for signal in [
            libc::SIGHUP,
            libc::SIGINT,
            libc::SIGUSR1,
            libc::SIGTERM,
            libc::SIGCHLD,
        ] {
            assert!(mask >> (signal - 1) & 1 == 1, "signal {signal} in {status}");
        }
    }
    new.len()
}

pub(crate) fn threads() -> Vec<String> {
    let entries = std::fs::read_dir("/proc/self/task").unwrap();
    (entries.map(|entry| entry.unwrap().path().display().to_string())).collect()
}

pub(crate) fn a_signal_reaches_the_programs_own_thread_and_ends_its_wait(transport: &str) {
    test_ranks(1, PATIENCE, |_| {
        let (before, port) = (threads(), HandJob::new(1));
        let _job = Rendezvous::new(0, 1, port.root().to_string(), "key")
            .join()
            .unwrap();
        let _shared = SharedNode::new(open(transport)).unwrap();
        let mut node = open(transport);
        assert_eq!(assert_new_threads_block_signals(&before), 2);

        let waker = node.waker().unwrap();
        // SAFETY: `wake` may be called in a signal handler.
        unsafe { signal_hook::low_level::register(libc::SIGALRM, move || waker.wake()) }.unwrap();
        // SAFETY: the call has no preconditions.
        unsafe { libc::alarm(1) };
        let events = node.wait(None, |event| assert!(matches!(event, Event::Woken)));
        assert_eq!(events.unwrap(), 1);
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

/// Makes a test of each of the above for a transport.
macro_rules! failure_tests {
    ($transport:ident) => {
        $crate::scenarios::failures::failure_tests! { $transport:
            a_forked_child_is_refused_and_its_parent_goes_on
            a_child_that_is_forked_in_a_handler_takes_no_message
            a_child_does_not_keep_its_dead_parents_connections_alive
            a_worker_that_panics_in_mid_stream_is_lost
            a_signal_reaches_the_programs_own_thread_and_ends_its_wait
        }
    };
    ($transport:ident: $($test:ident)*) => {
        mod $transport {$(
            #[test]
            fn $test() {
                $crate::scenarios::failures::$test(stringify!($transport));
            }
        )*}
    };
}
pub(crate) use failure_tests;
