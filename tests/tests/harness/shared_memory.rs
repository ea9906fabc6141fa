//! What a peer on the same host can do to memory that it shares.

use std::fs::{self, OpenOptions};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use btl::bootstrap::test_ranks;
use btl::{Access, Buffer, Event, Node, Tag};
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

/// The sender is stopped while it helps with the copy. That mostly finds it in mid-write.
#[test]
fn a_buffer_that_a_paused_sender_may_write_is_withheld() {
    const LEN: usize = 256 << 20;
    test_ranks(2, PATIENCE, |job| {
        let pids = job.all_gather(&std::process::id().to_le_bytes()).unwrap();
        let sender = Pid::from_raw(i32::from_le_bytes(pids[1][..].try_into().unwrap())).unwrap();
        let was_withheld = (0..50).any(|_| {
            let builder = Node::builder()
                .with(btl_sm::Sm)
                .param("sm.allow_ptrace", true);
            let mut node = builder.open().unwrap();
            let peers = node.add_procs(&job.exchange(node.address()).unwrap());
            let (peer, mut withheld) = (peers.unwrap()[1 - job.rank()], false);
            if job.rank() == 1 {
                node.send_owned(peer, Tag::new(1), vec![0; LEN]).unwrap();
                while node.snapshot().peers[0].operations > 0 {
                    node.progress(|_| {}).unwrap();
                }
            } else {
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
                std::thread::sleep(Duration::from_millis(5));
                kill_process(sender, Signal::STOP).unwrap();
                std::thread::sleep(Duration::from_millis(20));
                node.abort(peer).unwrap();
                let check = |event: Event<'_>| {
                    if let Event::Dropped {
                        buffer,
                        withheld: is,
                        ..
                    } = event
                    {
                        assert_eq!(buffer.as_ref().map(|it| it.as_ptr()), own.filter(|_| !is));
                        withheld = is;
                    }
                };
                node.progress(check).unwrap();
                drop(node);
                kill_process(sender, Signal::CONT).unwrap();
            }
            job.all_gather(&[withheld.into()]).unwrap()[0] == [1]
        });
        assert!(was_withheld);
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
