//! What the targets that drive whole nodes share. Most of it is that of the seeded tests.

#[path = "../../tests/nonsense/play.rs"]
mod play;
#[path = "../../tests/nonsense/scribble.rs"]
mod scribble;
#[path = "../../tests/nonsense/wire.rs"]
mod wire;

use btl::{Builder, Node};
use btl_openib::fuzz::{DUE, Damage};
use btl_openib::verbs::sim::{Fabric, Profile};
use btl_openib::{OpenIbOver, SimSockets};

use crate::play::Choices;

pub fn tamper_with_frames(input: &[u8]) {
    wire::tamper_with_frames(input);
}

pub fn scribble_on_rings(input: &[u8]) {
    scribble::scribble_on_rings(input);
}

/// Makes nodes on one simulated fabric. The bits of `variant` choose among its kinds.
pub fn simulated_openib(variant: u8) -> impl Fn() -> Builder {
    let (fabric, sim_sockets) = (Fabric::new(1), SimSockets::default());
    let fabric = if variant & 1 == 0 {
        fabric
    } else {
        fabric.with_reordering()
    };
    move || {
        let (profile, method) = match variant & 2 {
            0 => (Profile::infiniband(), "socket"),
            _ => (Profile::soft_roce(), "rdmacm"),
        };
        let (verbs, sim_sockets) = (fabric.host(profile), Some(sim_sockets.clone()));
        (Node::builder().with(OpenIbOver { verbs, sim_sockets }))
            .param("openib.cpc_include", method)
            .param("openib.receive_queues", "P,256,8:S,4096,16:S,16384,8")
            .param(
                "openib.eager_rdma_threshold",
                if variant & 4 == 0 { 1 } else { 1000 },
            )
    }
}

pub fn damage_packets(input: &[u8]) {
    let damage = |choices: &mut Choices<'_>| Damage {
        after: choices.below(8),
        offset: choices.below(256),
        bytes: choices.word().to_le_bytes()[..1 << choices.below(4)].to_vec(),
    };
    let choices = &mut Choices(input);
    let variant = choices.byte();
    // Damage that is due from the start meets the handshake.
    DUE.set((0..variant >> 6).map(|_| damage(choices)).collect());
    let tamper = |choices: &mut Choices<'_>| DUE.with_borrow_mut(|due| due.push(damage(choices)));
    play::play(choices.0, simulated_openib(variant), tamper);
}
