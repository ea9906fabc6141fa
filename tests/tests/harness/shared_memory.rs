//! What a peer on the same host can do to memory that it shares.

use std::fs::{self, OpenOptions};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use btl::bootstrap::{Job, test_ranks};
use btl::{Access, Buffer, Event, Node, Peer, RegionKey, Tag};
use btl_tests::PATIENCE;
use rustix::process::{Pid, Signal, kill_process};

use crate::scenarios::open;

#[test]
fn the_kernel_refuses_writes_to_a_read_only_region() {
    test_ranks(1, PATIENCE, |_| {
        for (access, is_writable) in [(Access::READ, false), (Access::ALL, true)] {
            let mut node = open("sm");
            let mut region = node.allocate_region(8, access).unwrap();
            region.write(0, b"original").unwrap();
            // This is the file whose descriptor a peer is sent.
            let mut open = fs::read_dir("/proc/self/fd")
                .unwrap()
                .map(|it| it.unwrap().path());
            let is_region =
                |link: std::path::PathBuf| link.to_string_lossy().contains("btl-region");
            let path = open
                .find(|it| fs::read_link(it).is_ok_and(is_region))
                .unwrap();
            let file = OpenOptions::new()
                .read(true)
                .write(true)
                .open(path)
                .unwrap();

            let readable = Buffer::map(file.as_fd(), 8, false).unwrap();
            let both = libc::PROT_READ | libc::PROT_WRITE;
            // SAFETY: the mapping is this test's, and more rights take nothing from it.
            let widened = unsafe { libc::mprotect(readable.as_ptr().cast(), 8, both) } == 0;
            let mapped = Buffer::map(file.as_fd(), 8, true).is_ok();
            let written = file.write_at(b"scribble", 0).is_ok();
            assert_eq!([widened, mapped, written], [is_writable; 3]);
        }
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

const LEN: usize = 256 << 20;

fn connect(job: &mut Job) -> (Node, Peer) {
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .param("sm.allow_ptrace", true);
    let mut node = builder.open().unwrap();
    let peers = node.add_procs(&job.exchange(node.address()).unwrap());
    let peer = peers.unwrap()[1 - job.rank()];
    node.send(peer, Tag::new(0), &[]).unwrap();
    node.wait(None, |_| {}).unwrap();
    job.barrier_with(|| node.progress(|_| {}).map(drop))
        .unwrap();
    (node, peer)
}

fn pid_of_rank_1(job: &mut Job) -> Pid {
    let pids = job.all_gather(&std::process::id().to_le_bytes()).unwrap();
    Pid::from_raw(i32::from_le_bytes(pids[1][..].try_into().unwrap())).unwrap()
}

#[test]
fn a_paused_sender_keeps_no_buffer_of_its_receivers() {
    test_ranks(2, PATIENCE, |job| {
        let sender = pid_of_rank_1(job);
        let (mut node, peer) = connect(job);
        job.barrier().unwrap();
        if job.rank() == 1 {
            let id = node.send_owned(peer, Tag::new(1), vec![0; LEN]).unwrap();
            assert!(node.wait_for(id, None, |_| {}).unwrap().result.is_err());
            return;
        }
        let mut landing = Some(vec![0; LEN]);
        let own = landing.as_ref().map(Vec::as_ptr);
        while landing.is_some() {
            let name = |event: Event<'_>| {
                if let Event::Incoming(incoming) = event {
                    incoming.land_in(landing.take().unwrap());
                }
            };
            node.progress(name).unwrap();
        }
        kill_process(sender, Signal::STOP).unwrap();
        node.abort(peer).unwrap();
        let mut returned = None;
        let note = |event: Event<'_>| {
            if let Event::Dropped { buffer, .. } = event {
                returned = buffer.map(|it| it.as_ptr());
            }
        };
        node.progress(note).unwrap();
        kill_process(sender, Signal::CONT).unwrap();
        assert_eq!(returned, own);
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

/// The owner is stopped while it helps with a get. That mostly finds it in mid-write.
#[test]
fn a_buffer_that_a_paused_owner_may_write_is_withheld() {
    test_ranks(2, PATIENCE, |job| {
        let owner = pid_of_rank_1(job);
        let was_withheld = (0..50).any(|_| {
            let (mut node, peer) = connect(job);
            let mut bytes = vec![0; LEN];
            // SAFETY: the buffer owns the vector, which nothing else uses.
            let memory =
                unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LEN, Access::READ, bytes) };
            let region = node.register_region(memory, Access::READ).unwrap();
            let key = job.all_gather(&region.key().to_bytes()).unwrap().remove(1);
            let mut withheld = false;
            if job.rank() == 1 {
                let mut is_lost = false;
                while !is_lost {
                    let note = |event: Event<'_>| is_lost |= matches!(event, Event::Lost { .. });
                    node.progress(note).unwrap();
                }
            } else {
                let (key, landing) = (RegionKey::from_bytes(&key).unwrap(), vec![0; LEN]);
                let own = landing.as_ptr();
                let pause = std::thread::spawn(move || {
                    std::thread::sleep(Duration::from_millis(5));
                    kill_process(owner, Signal::STOP).unwrap();
                });
                let id = node.get(peer, &key, 0, landing).unwrap();
                pause.join().unwrap();
                node.abort(peer).unwrap();
                let done = node.wait_for(id, None, |_| {}).unwrap();
                drop(node);
                kill_process(owner, Signal::CONT).unwrap();
                withheld = done.withheld;
                assert_eq!(done.buffer.as_ptr() != own, withheld);
            }
            job.all_gather(&[withheld.into()]).unwrap()[0] == [1]
        });
        assert!(was_withheld);
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
