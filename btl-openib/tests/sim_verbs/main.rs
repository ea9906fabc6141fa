//! The verbs checks on each kind of simulated device, and whole nodes under failure and at scale.

#![allow(unreachable_pub, reason = "a test binary exports nothing")]

#[macro_use]
#[path = "../verbs_checks/mod.rs"]
mod verbs_checks;
mod every_call;
mod growth;
mod job;
mod many_peers;
mod rollback;
mod staging;
#[path = "../verbs_checks/station.rs"]
mod station;

use btl_openib::verbs::sim::{Fabric, Network, Profile};

fn fabric() -> Fabric {
    Fabric::new(1).with_descriptors()
}

mod infiniband {
    use super::*;
    verbs_checks!(fabric().with_reordering().host(Profile::infiniband()));
}

mod roce_v1 {
    use super::*;
    verbs_checks!(fabric().host(Profile::new(Network::RoceV1)));
}

mod soft_roce {
    use super::*;
    verbs_checks!(fabric().host(Profile::soft_roce()));
}
