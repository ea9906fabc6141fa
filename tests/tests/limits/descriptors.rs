//! `ulimit -n`, which bounds a process's open files and its user's descriptors in flight.

use std::fs::File;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use btl::bootstrap::Job;
use btl::{Access, Event, Node, Region, RegionKey};
use btl_tests::{HandJob, Run};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, getrlimit};

use crate::rank::{Rank, assert_says, sm_and_tcp};
use crate::user::{self, LOGIN_FILES, ranks, set_hard};

const SIZE: usize = 64;
const HALF: usize = SIZE / 2;
const IN_FLIGHT: &str = "1024 descriptors in flight";

/// The lower half of the job calls the upper, which answers and then reads no more. That leaves
/// two descriptors in flight for each of 1024 pairs.
fn call_the_upper_half(job: &mut Job) -> Rank {
    let mut rank = Rank::join(job, sm_and_tcp());
    let calls = job.rank() < HALF;
    if calls {
        for &peer in &rank.peers[HALF..] {
            rank.node.connect(peer).unwrap();
        }
    }
    for has_turn in [calls, !calls, calls] {
        if has_turn {
            (0..3).for_each(|_| rank.wait(Duration::from_millis(5)));
        }
        job.barrier().unwrap();
    }
    rank
}

/// Keeps descriptors in flight up to the limit, as another program of the user might.
fn fill_the_flight() -> (UnixStream, UnixStream) {
    let (ends, file) = (
        UnixStream::pair().unwrap(),
        File::open("/dev/null").unwrap(),
    );
    let files = [file.as_fd(); 100];
    let send = |_| {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        let byte = [IoSlice::new(&[0])];
        sendmsg(&ends.0, &byte, &mut control, SendFlags::DONTWAIT).err()
    };
    assert_eq!((0..20).find_map(send), Some(Errno::TOOMANYREFS));
    ends
}

#[test]
fn ranks_that_compute_keep_nobody_from_shared_memory() {
    ranks(SIZE, |job| {
        let mut rank = call_the_upper_half(job);
        if job.rank() < HALF {
            rank.swap(0..HALF, 8, "sm");
        }
        job.barrier().unwrap();
        rank.swap(0..SIZE, 8, "sm");
        assert_eq!(rank.warnings(), "");
        rank.close();
    });
}

#[test]
fn at_the_hard_limit_connections_wait_for_descriptors_in_flight_to_arrive() {
    ranks(SIZE, |job| {
        set_hard(Resource::Nofile, LOGIN_FILES);
        let mut rank = call_the_upper_half(job);
        rank.swap(0..SIZE, 8, "sm");
        assert_eq!(rank.warnings(), "");
        rank.close();
    });
}

#[test]
fn descriptors_that_stay_in_flight_are_named_and_tcp_takes_over() {
    ranks(2, |job| {
        set_hard(Resource::Nofile, LOGIN_FILES);
        let _flight = fill_the_flight();
        let mut rank = Rank::join(job, sm_and_tcp().param("btl.connect_attempts", 5));
        rank.swap(0..2, 8, "tcp");
        // The second to give up may only see that the first has.
        let warnings = job.all_gather(rank.warnings().as_bytes()).unwrap();
        assert_says(String::from_utf8_lossy(&warnings.concat()), IN_FLIGHT);
        rank.close();
    });
}

#[test]
fn without_another_transport_they_are_named_in_the_error() {
    ranks(1, |_| {
        set_hard(Resource::Nofile, LOGIN_FILES);
        let _flight = fill_the_flight();
        let [mut hasty, mut patient] = [3, 100].map(|attempts| {
            let builder = Node::builder().with(btl_sm::Sm);
            builder
                .param("btl.connect_attempts", attempts)
                .open()
                .unwrap()
        });
        patient.add_procs(&[hasty.address().clone()]).unwrap();
        let peer = hasty.add_procs(&[patient.address().clone()]).unwrap()[0];
        hasty.connect(peer).unwrap();
        let mut lost = None;
        while lost.is_none() {
            patient.progress(|_| {}).unwrap();
            let handler = |event: Event<'_>| {
                if let Event::Lost { error, .. } = event {
                    lost = Some(error);
                }
            };
            hasty.wait(Some(Duration::from_millis(1)), handler).unwrap();
        }
        assert_says(lost.unwrap(), IN_FLIGHT);
    });
}

/// Each rank puts a byte in the other's new region. Returns its own, and the key of the other's.
fn share_regions(job: &mut Job, rank: &mut Rank) -> (Region, RegionKey) {
    let region = rank.node.allocate_region(8, Access::WRITE).unwrap();
    let keys = job.all_gather(&region.key().to_bytes()).unwrap();
    let key = RegionKey::from_bytes(&keys[1 - job.rank()]).unwrap();
    let peer = rank.peers[1 - job.rank()];
    rank.node.put(peer, &key, 0, vec![7]).unwrap();
    rank.complete(1);
    rank.swap(0..2, 8, "sm");
    let mut byte = [0];
    region.read(0, &mut byte).unwrap();
    assert_eq!(byte, [7]);
    (region, key)
}

fn mapped_regions() -> usize {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.matches("btl-region").count()
}

#[test]
fn a_region_is_mapped_though_many_descriptors_are_in_flight() {
    ranks(2, |job| {
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, 8, "sm");
        job.barrier().unwrap();
        let _flight = fill_the_flight();
        let _regions = share_regions(job, &mut rank);
        assert_eq!(mapped_regions(), 2);
        job.barrier().unwrap();
        rank.close();
    });
}

#[test]
fn at_the_hard_limit_a_region_is_served_by_its_owner_and_that_is_said() {
    ranks(2, |job| {
        set_hard(Resource::Nofile, LOGIN_FILES);
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, 8, "sm");
        job.barrier().unwrap();
        let _flight = fill_the_flight();
        let _regions = share_regions(job, &mut rank);
        assert_eq!(mapped_regions(), 1);
        assert_says(rank.warnings(), IN_FLIGHT);
        job.barrier().unwrap();
        rank.close();
    });
}

#[test]
fn the_soft_limit_rises_only_when_needed_and_leaves_the_program_room() {
    ranks(2, |job| {
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, 8, "sm");
        assert_eq!(getrlimit(Resource::Nofile).current, Some(LOGIN_FILES));
        let allocate = |_| {
            let region = rank.node.allocate_region(8, Access::READ).unwrap();
            let own_files = [(); 100].map(|()| File::open("/dev/null").unwrap());
            drop(own_files);
            region
        };
        let _regions = Vec::from_iter((0..1500).map(allocate));
        rank.close();
    });
}

#[test]
fn a_job_may_have_more_ranks_than_the_soft_limit_has_descriptors() {
    for transport in ["sm", "tcp"] {
        let line = format!("stress -n 48 --seconds 0.1 --mix small --json --btl {transport}");
        let rows = user::harness("--nofile=32:", &line)
            .success()
            .rows_of("stress");
        assert_eq!(rows[0]["ranks"], 48);
    }
}

#[test]
fn the_launcher_names_the_hard_limit() {
    let run = user::harness("--nofile=32", "run -n 48 -- true");
    run.exits(1).says("limit of 32 open files");
}

#[test]
fn other_ranks_name_the_limit_of_rank_0_and_not_their_own() {
    let job = HandJob::new(16);
    let line = "pingpong --btl tcp";
    let mut root = std::process::Command::new("prlimit");
    root.arg("--nofile=12").arg(btl_tests::harness_path());
    root.args(line.split(' '));
    let start = |rank| {
        let mut command = job.rank(rank, btl_tests::harness(line));
        // Those that rank 0 never accepted go on calling until then.
        command.env("BTL_BOOTSTRAP_TIMEOUT", "3s").start()
    };
    let root = job.rank(0, root).start();
    let others = Vec::from_iter((1..16).map(start));
    root.finish().exits(1).says("limit of 12 open files");
    let errors = String::from_iter(others.into_iter().map(|rank| rank.finish().exits(1).stderr));
    assert_says(errors, "limit of 12 open files");
}
