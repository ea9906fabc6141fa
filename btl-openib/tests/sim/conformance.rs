//! The conformance suite on several kinds of fabric, device and settings.

use btl::help::Help;
use btl::{Builder, Node};
use btl_openib::verbs::sim::{Fabric, Network, PortProfile, Profile};
use btl_openib::{OpenIbOver, SimSockets};

/// Fails the test if the fabric saw a rule broken.
struct Checked(Fabric);

impl Drop for Checked {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || self.0.violations().is_empty(),
            "{:?}",
            self.0.violations()
        );
    }
}

fn nodes(fabric: Fabric, devices: Vec<Profile>, params: &[(&str, &str)]) -> impl Fn() -> Builder {
    let (fabric, sim_sockets) = (Checked(fabric.with_descriptors()), SimSockets::default());
    move || {
        let fabric = &fabric;
        let builder = Node::builder().help(Help::callback(|_| {}));
        let builder = builder.with(OpenIbOver {
            verbs: fabric.0.host_with(devices.clone()),
            sim_sockets: Some(sim_sockets.clone()),
        });
        params.iter().fold(builder, |builder, (name, value)| {
            builder.param(*name, value)
        })
    }
}

fn reordering() -> Fabric {
    Fabric::new(1).with_reordering()
}

mod infiniband {
    use super::*;

    btl::conformance_suite!(nodes(Fabric::new(1), vec![Profile::infiniband()], &[]));
}

mod infiniband_reordered {
    use super::*;

    const HOT_AT_ONCE: &[(&str, &str)] = &[("openib.eager_rdma_threshold", "1")];

    btl::conformance_suite!(nodes(
        reordering(),
        vec![Profile::infiniband()],
        HOT_AT_ONCE
    ));
}

mod roce_rdmacm_reordered {
    use super::*;

    const RDMACM: &[(&str, &str)] = &[("openib.cpc_include", "rdmacm")];

    btl::conformance_suite!(nodes(reordering(), vec![Profile::soft_roce()], RDMACM));
}

mod mlx5 {
    use super::*;

    btl::conformance_suite!(nodes(reordering(), vec![Profile::mlx5()], &[]));
}

mod irdma {
    use super::*;

    btl::conformance_suite!(nodes(reordering(), vec![Profile::irdma()], &[]));
}

mod bnxt_re {
    use super::*;

    btl::conformance_suite!(nodes(reordering(), vec![Profile::bnxt_re()], &[]));
}

mod three_rails {
    use super::*;

    fn devices() -> Vec<Profile> {
        let mut devices = vec![Profile::new(Network::RoceV1AndV2); 2];
        devices[1].name = "sim1".to_owned();
        devices[1]
            .ports
            .push(PortProfile::new(Network::RoceV1AndV2));
        devices
    }

    btl::conformance_suite!(nodes(reordering(), devices(), &[]));
}

/// No inline data, short messages, one read at a time, and the smallest windows.
mod cramped {
    use super::*;

    const TINY: &[(&str, &str)] = &[
        ("openib.receive_queues", "P,64,1,0,1,1:S,4096,2,1,1"),
        ("openib.cq_size", "1"),
        ("openib.max_reads", "1"),
    ];

    fn device() -> Profile {
        let mut device = Profile::infiniband();
        device.max_inline = 0;
        device.ports[0].max_message = 10_000;
        device
    }

    btl::conformance_suite!(nodes(reordering(), vec![device()], TINY), no_room);
}

mod only_shared_queues {
    use super::*;

    const SHARED: &[(&str, &str)] = &[("openib.receive_queues", "S,128,64:S,8192,32")];

    btl::conformance_suite!(nodes(reordering(), vec![Profile::infiniband()], SHARED));
}
