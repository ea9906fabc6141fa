//! A test across processes that needs nothing but `cargo test`. Copy it into a crate's `tests/`.
//!
//! ```text
//! cargo test -p btl-tests --example multi_process_test
//! ```

#[test]
fn every_rank_hears_from_the_one_before() {
    use std::time::Duration;

    use btl::{Event, Node, Tag, bootstrap};

    // Starts this test binary again as three ranks, each of which runs the closure.
    bootstrap::test_ranks(3, Duration::from_secs(120), |job| {
        let mut node = Node::builder().with(btl_sm::Sm).open().unwrap();
        let peers = node
            .add_procs(&job.exchange(node.address()).unwrap())
            .unwrap();
        let (next, previous) = ((job.rank() + 1) % 3, (job.rank() + 2) % 3);
        node.send(peers[next], Tag::new(1), &[job.rank() as u8])
            .unwrap();

        let mut heard = None;
        while heard.is_none() {
            node.wait(None, |event| {
                if let Event::Message(message) = event {
                    heard = Some((message.peer(), message.into_vec()));
                }
            })
            .unwrap();
        }
        assert_eq!(heard, Some((peers[previous], vec![previous as u8])));
        node.close().unwrap();
    })
    .unwrap_or_else(|error| panic!("{error}"));
}
