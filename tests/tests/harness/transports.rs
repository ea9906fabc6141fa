//! The scenarios on loopback, sm and tcp.

use std::time::Duration;

use btl::bootstrap::test_ranks;
use btl::{Event, Tag};

use crate::scenarios::*;

macro_rules! on_any_transport {
    ($transport:literal, long: $long:expr) => {
        #[test]
        fn verified_pingpong() {
            pingpong($transport);
        }

        #[test]
        fn verified_streams() {
            streams($transport, &[0, 1, 4097, 300_001]);
        }

        #[test]
        fn sixteen_ranks_gather_through_a_small_pool() {
            gather_through_a_small_pool($transport, $long);
        }

        #[test]
        fn stress_is_clean() {
            stress($transport, 5);
        }
    };
}

macro_rules! between_processes {
    ($transport:literal) => {
        #[test]
        fn the_rest_go_on_after_a_rank_is_killed() {
            the_rest_go_on_after_a_kill($transport, 2);
        }

        #[test]
        fn a_counter_ends_exact() {
            a_counter_of_eight_ranks_ends_exact($transport, 500);
        }

        #[test]
        #[ignore = "needs 9 GiB of memory"]
        fn four_gibibytes_and_a_byte() {
            a_huge_message_needs_no_third_buffer($transport);
        }
    };
}

mod loopback {
    use super::*;
    on_any_transport!("loopback", long: 64 << 10);
}

mod sm {
    use super::*;
    on_any_transport!("sm", long: 256 << 10);
    between_processes!("sm");

    #[test]
    fn the_rest_go_on_after_rank_0_is_killed() {
        the_rest_go_on_after_a_kill("sm", 0);
    }
}

mod tcp {
    use super::*;
    on_any_transport!("tcp", long: 192 << 10);
    between_processes!("tcp");
}

/// Each of the two processes may use 32 MiB beside its buffer.
fn a_huge_message_needs_no_third_buffer(transport: &str) {
    const LENGTH: usize = (4 << 30) + 1;
    // Its length is a prime, so that an offset cut to 32 bits shows.
    let tile: Vec<u8> = (0..65_521_u32).map(|at| (at ^ at >> 8) as u8).collect();
    test_ranks(2, Duration::from_secs(900), |job| {
        let mut node = open(transport);
        let peers = node
            .add_procs(&job.exchange(node.address()).unwrap())
            .unwrap();
        let mut buffer = vec![0; LENGTH];
        let mut spare = None;
        if job.rank() == 0 {
            buffer
                .chunks_mut(tile.len())
                .for_each(|piece| piece.copy_from_slice(&tile[..piece.len()]));
            node.send_owned(peers[1], Tag::new(1), buffer).unwrap();
        } else {
            spare = Some(buffer);
        }
        let mut done = false;
        while !done {
            node.wait(None, |event| match event {
                Event::Incoming(incoming) => incoming.land_in(spare.take().unwrap()),
                Event::Message(message) => {
                    assert_eq!(message.data().len(), LENGTH);
                    assert!(
                        message
                            .data()
                            .chunks(tile.len())
                            .all(|piece| tile.starts_with(piece))
                    );
                    done = true;
                }
                Event::Completed(completion) => done = completion.result.map(|()| true).unwrap(),
                Event::Left(_) if done => {}
                other => panic!("{other:?}"),
            })
            .unwrap();
        }
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let mut words = status
            .split_whitespace()
            .skip_while(|word| *word != "VmHWM:");
        let peak = words.nth(1).unwrap().parse::<usize>().unwrap() << 10;
        assert!(
            (LENGTH..=LENGTH + (32 << 20)).contains(&peak),
            "peak memory is {peak}"
        );
        node.close().unwrap();
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
