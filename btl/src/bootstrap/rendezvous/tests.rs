use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Instant;

use super::*;
use crate::bootstrap::local::reserve_port;
use crate::proof::OPENING_LEN;

const PATIENT: Duration = Duration::from_secs(60);
const BRIEF: Duration = Duration::from_millis(300);

struct Port {
    root: String,
    _reservation: OwnedFd,
}

impl Port {
    fn new() -> Self {
        let (_reservation, root) = reserve_port().unwrap();
        Self {
            root: root.to_string(),
            _reservation,
        }
    }

    fn rank(&self, rank: usize, size: usize) -> Rendezvous {
        Rendezvous::new(rank, size, &self.root, "key").timeout(PATIENT)
    }

    fn start(&self, rank: usize, size: usize) -> JoinHandle<Result<Job>> {
        let rendezvous = self.rank(rank, size);
        thread::spawn(|| rendezvous.join())
    }

    fn job(&self, size: usize) -> Vec<Job> {
        let ranks: Vec<_> = (0..size).map(|rank| self.start(rank, size)).collect();
        ranks
            .into_iter()
            .map(|rank| finish(rank).unwrap())
            .collect()
    }

    fn stranger(&self) -> TcpStream {
        let start = Instant::now();
        loop {
            match TcpStream::connect(&self.root) {
                Ok(stream) => return stream,
                Err(error) => assert!(start.elapsed() < PATIENT, "{error}"),
            }
            thread::sleep(Duration::from_millis(5));
        }
    }
}

fn finish<T>(thread: JoinHandle<T>) -> T {
    let start = Instant::now();
    while !thread.is_finished() {
        assert!(start.elapsed() < 2 * PATIENT, "a rank hangs");
        thread::sleep(Duration::from_millis(2));
    }
    thread.join().unwrap()
}

fn on_each<T: Send + 'static>(jobs: Vec<Job>, body: fn(Job) -> T) -> Vec<T> {
    let threads: Vec<_> = jobs
        .into_iter()
        .map(|job| thread::spawn(move || body(job)))
        .collect();
    threads.into_iter().map(finish).collect()
}

fn both_kinds(size: usize) -> [Vec<Job>; 2] {
    [Port::new().job(size), Job::in_process(size).unwrap()]
}

#[test]
fn collectives_repeat_and_a_rank_may_leave_straight_after_its_last() {
    for jobs in both_kinds(9) {
        on_each(jobs, |mut job| {
            for length in [0, 1, 4096, Job::MAX_CONTRIBUTION] {
                job.barrier().unwrap();
                let all = job.all_gather(&vec![job.rank() as u8; length]).unwrap();
                assert!(all.into_iter().eq((0..9).map(|rank| vec![rank; length])));
            }
        });
    }
}

#[test]
fn a_rank_in_a_barrier_serves_a_peer_that_has_not_arrived() {
    for mut jobs in both_kinds(2) {
        let (mut late, mut early) = (jobs.remove(0), jobs.remove(0));
        let (serve, served) = std::sync::mpsc::sync_channel(0);
        let late = thread::spawn(move || {
            served.recv_timeout(PATIENT).unwrap();
            late.barrier()
        });
        let serve = || {
            let _ = serve.try_send(());
            thread::sleep(Duration::from_millis(1));
            Ok::<_, BootstrapError>(())
        };
        early.barrier_with(serve).unwrap();
        finish(late).unwrap();
    }
}

#[test]
fn a_rank_that_leaves_a_long_result_unread_is_not_lost() {
    const SIZE: usize = 8;
    let port = Port::new();
    let settings = crate::params::Settings::new().without_environment();
    let settings = settings.set("btl.peer_timeout", "3s");
    let params = settings.resolve(&crate::config::all_params()).unwrap();
    let busy = std::sync::Barrier::new(SIZE);
    let rank = |rank| {
        let mut job = port.rank(rank, SIZE).params(&params).join().unwrap();
        let (bytes, mut pauses) = (vec![1; Job::MAX_CONTRIBUTION], rank == 1);
        if !pauses {
            busy.wait();
        }
        let serve = || {
            if std::mem::take(&mut pauses) {
                busy.wait();
                thread::sleep(Duration::from_secs(3));
            }
            thread::sleep(Duration::from_millis(1));
            Ok::<_, BootstrapError>(())
        };
        assert_eq!(job.all_gather_with(&bytes, serve).unwrap().len(), SIZE);
        job.barrier().unwrap();
    };
    thread::scope(|scope| (0..SIZE).for_each(|at| drop(scope.spawn(move || rank(at)))));
}

#[test]
fn a_lost_rank_fails_every_later_collective_of_the_others() {
    for lost in [0, 2] {
        for mut jobs in both_kinds(4) {
            drop(jobs.remove(lost));
            for error in on_each(jobs, |mut job| [job.barrier(), job.barrier()]).concat() {
                assert!(matches!(error, Err(BootstrapError::RankLost { rank }) if rank == lost));
            }
        }
    }
}

#[test]
fn an_overlong_contribution_is_refused_and_the_job_goes_on() {
    let mut job = Port::new().job(1).remove(0);
    let error = job.all_gather(&vec![0; Job::MAX_CONTRIBUTION + 1]);
    assert!(matches!(error, Err(BootstrapError::TooLong { .. })));
    assert_eq!(job.all_gather(b"x").unwrap(), [b"x"]);
}

#[test]
fn a_late_root_is_reached() {
    let port = Port::new();
    let early = port.start(1, 2);
    thread::sleep(BRIEF);
    let _root = finish(port.start(0, 2)).unwrap();
    assert_eq!(finish(early).unwrap().rank(), 1);
}

#[test]
fn an_absent_or_silent_root_is_an_error() {
    let port = Port::new();
    let call = || {
        let rank = port.rank(1, 2).timeout(BRIEF);
        finish(thread::spawn(|| rank.join()))
            .unwrap_err()
            .to_string()
    };
    let absent = call();
    assert!(
        absent.contains(&port.root) && absent.contains("attempts"),
        "{absent}"
    );
    let _silent = TcpListener::bind(&port.root).unwrap();
    assert!(call().contains("timed out"));
}

#[test]
fn missing_ranks_are_named() {
    let error = Port::new().rank(0, 3).timeout(BRIEF).join().unwrap_err();
    assert!(
        error.to_string().starts_with("missing ranks 1, 2 after"),
        "{error}"
    );
}

#[test]
fn a_duplicate_rank_fails_a_job_that_is_forming() {
    let port = Port::new();
    // This holds the slot for certain before its twin calls.
    let root = port.start(0, 3);
    let first = port.rank(1, 3);
    let mut first = first
        .call(&first.parse_root().unwrap(), &mut first.startup_timer())
        .unwrap();
    let errors = [
        finish(port.start(1, 3)).unwrap_err(),
        finish(root).unwrap_err(),
        first.receive(PATIENT).unwrap_err(),
    ];
    for error in errors {
        assert!(
            matches!(error, BootstrapError::DuplicateRank { rank: 1 }),
            "{error}"
        );
    }
}

#[test]
fn a_duplicate_rank_leaves_a_formed_job_alone() {
    let port = Port::new();
    let jobs = port.job(2);
    for twin in 0..2 {
        let error = finish(port.start(twin, 2)).unwrap_err();
        assert!(
            matches!(error, BootstrapError::DuplicateRank { rank } if rank == twin),
            "{error}"
        );
    }
    on_each(jobs, |mut job| job.barrier().unwrap());
}

#[test]
fn strangers_and_misfits_are_turned_away_and_the_job_forms() {
    let port = Port::new();
    let root = port.start(0, 2);
    let silent: Vec<_> = (0..200).map(|_| port.stranger()).collect();
    drop(port.stranger());
    let overlong = Message::Contribution(vec![0; 4096]).encode();
    for junk in [
        &b"GET / HTTP/1.1\r\n\r\n"[..],
        &overlong[..32],
        &Message::Formed.encode(),
    ] {
        let mut stranger = port.stranger();
        stranger.write_all(junk).unwrap();
        assert_eq!(stranger.read(&mut [0; 8]).unwrap_or(0), 0);
    }
    for key in ["kez", "key2", "k"] {
        let error = Rendezvous::new(1, 2, &port.root, key).join().unwrap_err();
        assert!(matches!(error, BootstrapError::WrongKey), "{error}");
    }
    let error = port.rank(1, 3).join().unwrap_err();
    assert!(matches!(
        error,
        BootstrapError::SizeMismatch { ours: 3, root: 2 }
    ));

    let jobs = vec![finish(port.start(1, 2)).unwrap(), finish(root).unwrap()];
    on_each(jobs, |mut job| job.barrier().unwrap());
    drop(silent);
}

/// Passes one connection on to `to`, and returns what each end has said once both have closed.
fn relay(listener: TcpListener, to: TcpStream) -> [Vec<u8>; 2] {
    let (from, _) = listener.accept().unwrap();
    let pass = |mut from: &TcpStream, mut to: &TcpStream| {
        let (mut said, mut piece) = (Vec::new(), [0; 256]);
        while let Ok(len @ 1..) = from.read(&mut piece) {
            said.extend(&piece[..len]);
            let _ = to.write_all(&piece[..len]);
        }
        let _ = to.shutdown(std::net::Shutdown::Write);
        said
    };
    thread::scope(|scope| {
        let root = scope.spawn(|| pass(&to, &from));
        [pass(&from, &to), root.join().unwrap()]
    })
}

#[test]
fn a_recorded_handshake_holds_no_key_and_its_replay_is_refused() {
    const KEY: &[u8] = b"Qz7#vK1!pW9$xR4&";
    let start = |rank, root: &str| {
        let rendezvous = Rendezvous::new(rank, 2, root, KEY).timeout(PATIENT);
        thread::spawn(|| rendezvous.join())
    };
    let listen = || {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        (listener.local_addr().unwrap().to_string(), listener)
    };
    let (port, (address, tap)) = (Port::new(), listen());
    let ranks = [start(0, &port.root), start(1, &address)];
    let to_root = port.stranger();
    let recording = thread::spawn(|| relay(tap, to_root));
    drop(ranks.map(|rank| finish(rank).unwrap()));
    let [rank_said, root_said] = finish(recording);
    for said in [&rank_said, &root_said] {
        assert!(
            !said
                .windows(5)
                .any(|it| KEY.windows(5).any(|part| part == it))
        );
    }

    let root = start(0, &port.root);
    let (mut replay, mut answer) = (port.stranger(), Vec::new());
    replay.write_all(&rank_said).unwrap();
    let _ = replay.read_to_end(&mut answer);
    assert_eq!(answer.len(), OPENING_LEN, "only a challenge");

    let (address, impostor) = listen();
    let rank = start(1, &address);
    let (mut stream, mut heard) = (impostor.accept().unwrap().0, Vec::new());
    stream.write_all(&root_said).unwrap();
    assert!(matches!(finish(rank), Err(BootstrapError::WrongKey)));
    let _ = stream.read_to_end(&mut heard);
    assert!(heard.len() <= OPENING_LEN, "only a greeting");

    drop([start(1, &port.root), root].map(|rank| finish(rank).unwrap()));
}

#[test]
fn a_rank_that_comes_back_is_told_what_became_of_its_place() {
    let port = Port::new();
    let mut jobs = port.job(3);
    jobs.remove(2).abandon();
    drop(jobs.remove(1));
    let error = port.rank(2, 3).join().unwrap_err();
    assert!(
        matches!(error, BootstrapError::Replacement { rank: 2 }),
        "{error}"
    );
    let error = port.rank(1, 3).timeout(BRIEF).join().unwrap_err();
    assert!(
        matches!(error, BootstrapError::EarlierJob { rank: 1, .. }),
        "{error}"
    );
}

#[test]
fn a_collective_can_be_given_a_timeout() {
    for mut jobs in both_kinds(2) {
        jobs[0].set_timeout(Duration::from_millis(20));
        let serve = || Ok::<_, BootstrapError>(());
        for result in [jobs[0].barrier_with(serve), jobs[0].barrier()] {
            assert!(matches!(result, Err(BootstrapError::TimedOut { .. })));
        }
    }
}

#[test]
fn senseless_settings_are_named() {
    for (rendezvous, named) in [
        (Rendezvous::new(2, 2, "127.0.0.1:1", "k"), "BTL_RANK is 2"),
        (Rendezvous::new(0, 0, "127.0.0.1:1", "k"), "BTL_SIZE is 0"),
        (
            Rendezvous::new(0, usize::MAX, "127.0.0.1:1", "k"),
            "BTL_SIZE",
        ),
        (
            Rendezvous::new(0, 2, "127.0.0.1:1", ""),
            "BTL_KEY has 0 bytes",
        ),
        (
            Rendezvous::new(0, 2, "127.0.0.1:1", [0; 1025]),
            "BTL_KEY has 1025 bytes",
        ),
        (Rendezvous::new(0, 2, "127.0.0.1", "k"), "host:port"),
        (Rendezvous::new(1, 2, "fd00::1", "k"), "[fd00::1]:7000"),
        (Rendezvous::new(1, 2, "tcp://node0:7", "k"), "host:port"),
        (Rendezvous::new(1, 2, "$(MASTER_ADDR):7", "k"), "host:port"),
        (Rendezvous::new(1, 2, "10.0.0.300:7", "k"), "host:port"),
        (Rendezvous::new(1, 2, "224.0.0.1:7", "k"), "host:port"),
        (Rendezvous::new(1, 2, "[fe80::1]:7", "k"), "%eth0"),
        (Rendezvous::new(0, 2, "127.0.0.1:0", "k"), "port 0"),
    ] {
        let error = rendezvous.join().unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}

#[test]
fn every_kind_of_job_refuses_a_size_out_of_range() {
    for size in [0, Job::MAX_SIZE + 1] {
        for error in [
            Rendezvous::new(0, size, "127.0.0.1:1", "k")
                .join()
                .unwrap_err(),
            Job::in_process(size).unwrap_err(),
            crate::bootstrap::LocalJob::new(size).unwrap_err(),
        ] {
            assert!(error.to_string().contains("1 to 1048576 ranks"), "{error}");
        }
    }
}

#[test]
fn a_root_address_of_another_host_is_not_blamed_on_ports() {
    let elsewhere = Rendezvous::new(0, 2, "192.0.2.1:7000", "k");
    let error = elsewhere.timeout(BRIEF).join().unwrap_err();
    assert!(
        error.to_string().contains("no address of this host"),
        "{error}"
    );
}

#[test]
fn messages_survive_the_wire_byte_by_byte() {
    let missing = Fault::Missing {
        ranks: vec![1, 5],
        refused: 2,
        waited: BRIEF,
    };
    for message in [
        Message::Gathered(vec![vec![], vec![1, 2]]),
        Message::Failed(missing),
    ] {
        let mut input = bytes::BytesMut::new();
        for byte in message.encode() {
            assert_eq!(Message::take(&mut input, 100), Ok(None));
            input.extend([byte]);
        }
        assert_eq!(Message::take(&mut input, 100), Ok(Some(message)));
    }
}
