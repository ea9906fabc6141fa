//! The devices and settings of one seeded job.

use btl::transport::Clock;
use btl_openib::SimSockets;
use btl_openib::verbs::sim::{Fabric, Network, Profile};
use btl_openib::verbs::{Atomics, PortNumber};
use fastrand::Rng;

use super::member::Member;
use crate::station::builder;

const CLASSES: [&str; 5] = [
    "P,256,128,96,32:S,4096,64:S,12288,16",
    "P,128,32:P,2048,16:P,16384,8",
    "S,128,64:S,8192,32",
    "P,64,1,0,1,1:S,4096,2,1,1",
    "P,512,200,20,3",
];

const ATOMICS: [Atomics; 3] = [Atomics::None, Atomics::Device, Atomics::Global];

#[derive(Debug)]
pub struct Setup {
    pub nodes: usize,
    pub steps: u32,
    pub reordering: bool,
    pub mishaps: bool,
    /// What every device's atomics are, or `None` if they differ.
    pub atomics: Option<Atomics>,
    /// What every device poses as, or `None` for devices with habits drawn at random.
    driver: Option<fn() -> Profile>,
    network: Network,
    /// The ports of each device of a host.
    ports: &'static [usize],
    /// Hosts draw their completion queue limits from below this.
    max_cqe: Option<u32>,
    params: Vec<(&'static str, &'static str)>,
    sim_sockets: SimSockets,
}

impl Setup {
    pub fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let choices: [(_, &[_]); 10] = [
            ("openib.receive_queues", &CLASSES),
            ("openib.cpc_include", &["socket", "rdmacm"]),
            ("openib.cq_size", &["1"]),
            ("openib.min_rdma_size", &["0", "20k"]),
            ("openib.max_reads", &["1", "64"]),
            ("openib.eager_rdma_threshold", &["1", "16"]),
            ("openib.use_message_coalescing", &["true", "false"]),
            ("btl.queue_limit", &["64k", "256k"]),
            ("btl.pool_size", &["256k", "1m"]),
            ("btl.linger", &["0s", "100ms"]),
        ];
        Self {
            params: choices
                .iter()
                .map(|(name, values)| (*name, values[rng.usize(..values.len())]))
                .collect(),
            nodes: rng.usize(2..7),
            steps: rng.u32(300..1500),
            reordering: rng.u8(..4) > 0,
            mishaps: rng.bool(),
            atomics: ATOMICS.get(rng.usize(..4)).copied(),
            network: [Network::InfiniBand, Network::RoceV1, Network::RoceV2][rng.usize(..3)],
            ports: [&[1][..], &[1], &[2], &[1, 1]][rng.usize(..4)],
            driver: None,
            max_cqe: rng.bool().then_some(1000),
            sim_sockets: SimSockets::default(),
        }
    }

    /// Makes the queues too small for full windows.
    pub fn cramp(&mut self) {
        self.max_cqe = Some(200);
        self.params
            .push(("openib.receive_queues", CLASSES[self.steps as usize % 2]));
    }

    /// The device and port of the second rail.
    pub fn spare(&self) -> Option<(usize, PortNumber)> {
        match self.ports {
            [2] => Some((0, PortNumber(2))),
            [1, 1] => Some((1, PortNumber(1))),
            _ => None,
        }
    }

    /// Makes every device pose as a real one.
    pub fn pose_as(&mut self, driver: fn() -> Profile) {
        (self.driver, self.atomics) = (Some(driver), Some(driver().limits.atomics));
    }

    pub fn member(&self, rank: usize, fabric: &Fabric, clock: &Clock, rng: &mut Rng) -> Member {
        let devices = self.ports.iter().enumerate().map(|(index, &ports)| {
            let name = format!("sim{index}");
            if let Some(driver) = self.driver {
                let mut profile = Profile { name, ..driver() };
                profile.ports = vec![profile.ports[0].clone(); ports];
                return profile;
            }
            let mut profile = Profile {
                name,
                ..Profile::new(self.network)
            };
            profile.ports[0].max_message = [20_000, 1 << 30][rng.usize(..2)];
            profile.ports = vec![profile.ports[0].clone(); ports];
            profile.max_inline = [0, 60, 220][rng.usize(..3)];
            (profile.writes_in_order, profile.endless_retry) = (rng.bool(), rng.bool());
            profile.limits.atomics = self.atomics.unwrap_or(ATOMICS[rng.usize(..3)]);
            match self.max_cqe.map(|most| rng.u32(16..most)) {
                Some(limit) if rng.bool() => profile.limits.max_cqe = limit,
                Some(limit) => profile.cq_ceiling = Some((limit, -libc::ENOMEM)),
                None => profile.rounds_cq_sizes = rng.bool(),
            }
            profile
        });
        let sim = fabric.host_with(devices.collect());
        let builder = builder(&sim, &self.sim_sockets).simulated(clock.clone(), rng.u64(..));
        Member::new(
            rank,
            self.nodes,
            sim,
            self.params.iter().fold(builder, |builder, (name, value)| {
                builder.param(*name, value)
            }),
            [1, 20_000, 1 << 20][rng.usize(..3)],
        )
    }
}
