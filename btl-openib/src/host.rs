//! The devices, settings and counters that all of a module's connections share.

use btl::help::{Help, show};
use btl::transport::{Cause, Clock, Pool};

use crate::HELP;
use crate::counters::Counters;
use crate::device::Device;
use crate::error::{Failure, RailFailure};
use crate::params::Config;
use crate::ports::Port;
use crate::reads::ReadLimit;
use crate::sizing::Scale;
use crate::verbs::{ForkSafety, Verbs};

/// A local port in use.
pub(crate) struct LocalPort {
    pub(crate) port: Port,
    /// Such as `mlx5_0:1`.
    pub(crate) name: String,
    /// The bytes that this node has sent, written or read through it.
    pub(crate) bytes: u64,
}

pub(crate) struct Host<V: Verbs> {
    pub(crate) verbs: V,
    pub(crate) devices: Vec<Device<V>>,
    pub(crate) ports: Vec<LocalPort>,
    pub(crate) config: Config,
    pub(crate) fork_safety: ForkSafety,
    pub(crate) clock: Clock,
    pub(crate) pool: Pool,
    pub(crate) help: Help,
    pub(crate) random: fastrand::Rng,
    pub(crate) reads: ReadLimit,
    pub(crate) counters: Counters,
    /// How often the node has prepared to sleep.
    pub(crate) sleeps: u64,
    /// Where an inline packet is put together.
    pub(crate) scratch: Vec<u8>,
    /// Empty buffers, for copies of packets that arrive out of order.
    pub(crate) spare_copies: Vec<Vec<u8>>,
    pub(crate) warned_of_registration: bool,
}

impl<V: Verbs> Host<V> {
    /// The reads that a queue pair serves at once; 0, so that the peer knows, if it can start none.
    pub(crate) fn reads_in(&self, device: usize) -> u8 {
        let limits = &self.devices[device].limits;
        match limits.max_reads_out {
            0 => 0,
            _ => self.config.reads_in.min(limits.max_reads_in),
        }
    }

    /// Whether the device can reach the node's pool.
    pub(crate) fn register_pool(&mut self, device: usize) -> bool {
        let registered = self.devices[device].register_pool(&self.pool);
        self.or_warn(registered).unwrap_or(false)
    }

    /// Warns once of a failed registration that a copy can replace, unless `buffers fitted` has
    /// already told the user of the limit.
    pub(crate) fn or_warn<T>(&mut self, registered: Result<T, Cause>) -> Option<T> {
        if let Err(cause) = &registered
            && !self.devices.iter().any(|it| it.domain.is_fitted())
            && !std::mem::replace(&mut self.warned_of_registration, true)
        {
            show!(self.help, HELP, "cannot register memory", cause);
        }
        registered.ok()
    }

    /// Says how much locked memory the peers held need, if that is what `cause` is about.
    pub(crate) fn explain(&self, cause: &Cause, peers: usize) {
        let cause = (cause.downcast_ref::<RailFailure>()).map_or(cause, |failure| &failure.cause);
        if let Some(Failure::LockedMemory { device, limit, .. }) = cause.downcast_ref()
            && let Some(it) = self.devices.iter().find(|it| it.domain.name == *device)
        {
            let scale = match self.config.fits_to_limit {
                true => Scale::SMALLEST,
                false => Scale::FULL,
            };
            let needed = it.footprint.shared(scale) + it.footprint.connection(scale) * peers as u64;
            show!(
                self.help,
                HELP,
                "locked memory too low",
                device,
                limit,
                needed
            );
        }
    }
}
