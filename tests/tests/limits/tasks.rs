//! `ulimit -u`, which counts a user's processes and threads.

use btl::bootstrap::Rendezvous;
use btl::shared::SharedNode;
use btl_tests::HandJob;
use rustix::process::Resource;

use crate::rank::{Rank, assert_says, sm_and_tcp};
use crate::user::{self, ranks, set_hard};

#[test]
fn a_node_needs_no_thread_and_what_needs_one_names_the_limit() {
    ranks(2, |job| {
        set_hard(Resource::Nproc, 1);
        let mut rank = Rank::join(job, sm_and_tcp());
        rank.swap(0..2, 1 << 20, "sm");
        rank.close();

        let port = HandJob::new(2);
        let root = Rendezvous::new(0, 2, port.root().to_string(), "key").join();
        assert_says(root.unwrap_err(), "ulimit -u");
        let shared = SharedNode::new(sm_and_tcp().open().unwrap());
        assert_says(shared.unwrap_err(), "ulimit -u");
    });
}

#[test]
fn the_launcher_names_the_limit() {
    for line in [
        "pingpong --btl sm",
        "pingpong --btl loopback",
        "run -- true",
    ] {
        user::harness("--nproc=1", line).exits(1).says("ulimit -u");
    }
}
