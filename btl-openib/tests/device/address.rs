//! A port that loses its address for a moment.

use std::process::Command;

use crate::pair::Pair;

fn sh(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status();
    assert!(status.unwrap().success(), "{script}");
}

/// A soft-RoCE device of this test's own.
struct Device;

impl Drop for Device {
    fn drop(&mut self) {
        sh("rdma link delete rxe_flap; ip link delete flap0");
    }
}

#[test]
fn the_peer_is_lost_with_that_cause_and_can_be_added_again() {
    sh("ip link add flap0 up type dummy; ip address add 10.77.9.1/24 dev flap0");
    let _device = Device;
    sh("rdma link add rxe_flap type rxe netdev flap0");
    let node = || crate::node("socket").param("openib.if_include", "rxe_flap");
    let mut pair = Pair::new(node(), node());
    pair.ping(b"before");

    sh("ip address del 10.77.9.1/24 dev flap0; sleep 0.2; ip address add 10.77.9.1/24 dev flap0");
    pair.until(|pair| (pair.lost.len() == 2).then_some(()));
    let names_it = |error: &String| error.contains("has lost the address");
    assert!(pair.lost.iter().all(names_it), "{:?}", pair.lost);

    sh("until ibv_devinfo -v -d rxe_flap | grep -q 10.77.9.1; do sleep 0.1; done");
    pair.progress();
    for side in [0, 1] {
        pair.nodes[side].del_procs(&[pair.peers[side]]).unwrap();
        let other = pair.nodes[1 - side].address().clone();
        pair.peers[side] = pair.nodes[side].add_procs(&[other]).unwrap()[0];
    }
    pair.ping(b"after");
}
