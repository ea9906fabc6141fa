//! Devices, their limits and their asynchronous events.

use super::{CqTag, Driver, PortNumber, QpNumber, SrqTag};

/// A device as listed, before it is opened.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The kernel's name for it, such as `mlx5_0`.
    pub name: String,
    /// The node GUID.
    pub guid: u64,
    /// Whether it speaks the InfiniBand transport, as RoCE does and iWARP does not.
    pub infiniband_transport: bool,
    /// The cores nearest to it; empty where the system does not say.
    pub near_cores: Vec<usize>,
}

/// What a device can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceLimits {
    /// Ports, numbered from 1.
    pub ports: u8,
    /// Entries in one completion queue.
    pub max_cqe: u32,
    /// Queue pairs.
    pub max_qp: u32,
    /// Work requests in one send or receive queue.
    pub max_qp_wr: u32,
    /// Shared receive queues; 0 if it has none.
    pub max_srq: u32,
    /// Receives in one shared queue.
    pub max_srq_wr: u32,
    /// Registrations.
    pub max_mr: u32,
    /// Bytes in one registration.
    pub max_mr_size: u64,
    /// Reads and atomics that one queue pair can serve at once.
    pub max_reads_in: u8,
    /// Reads and atomics that one queue pair can have outstanding.
    pub max_reads_out: u8,
    /// What its atomics are atomic against.
    pub atomics: Atomics,
    /// Its driver, for what no query tells.
    pub driver: Driver,
}

impl DeviceLimits {
    /// The limits of a usual device with this driver. Those that firmware sets may differ.
    pub(crate) fn usual(driver: Driver) -> Self {
        let roomy = Self {
            ports: 1,
            max_cqe: (1 << 22) - 1,
            max_qp: 1 << 18,
            max_qp_wr: 1 << 15,
            max_srq: 1 << 16,
            max_srq_wr: (1 << 15) - 1,
            max_mr: 1 << 20,
            max_mr_size: u64::MAX,
            max_reads_in: 16,
            max_reads_out: 16,
            atomics: Atomics::Device,
            driver,
        };
        match driver {
            Driver::Mlx5 | Driver::Other => roomy,
            Driver::Irdma => Self {
                max_cqe: (1 << 20) - 2,
                max_qp_wr: 4063,
                max_srq: 0,
                max_srq_wr: 0,
                max_reads_in: 127,
                max_reads_out: 255,
                atomics: Atomics::None,
                ..roomy
            },
            Driver::BnxtRe => Self {
                max_cqe: (1 << 20) - 1,
                max_qp_wr: 4351,
                max_srq: (1 << 16) - 1,
                max_reads_in: 126,
                max_reads_out: 126,
                atomics: Atomics::Global,
                ..roomy
            },
        }
    }
}

/// What a device's atomic operations are atomic against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Atomics {
    /// It has none.
    None,
    /// Other atomics through the same device, but not the processor's.
    Device,
    /// Every other atomic access to the word.
    Global,
}

/// What happens to registered memory when the process forks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForkSafety {
    /// The kernel copies pinned pages for the child: any memory may be registered.
    Native,
    /// Registered pages are missing in the child: register only pages that hold nothing else.
    PagesWithheld,
    /// A fork may detach the parent's pages from the device.
    Unprotected,
}

/// Something a device reports outside any completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AsyncEvent {
    /// A completion queue overran or broke, and is of no further use.
    CqError(CqTag),
    /// A queue pair went to the error state by itself.
    QpFatal(QpNumber),
    /// A peer sent a queue pair an invalid request, and it went to the error state.
    QpRequestError(QpNumber),
    /// A peer broke a queue pair's access rights, and it went to the error state.
    QpAccessError(QpNumber),
    /// A queue pair in the error state will take nothing more from its shared receive queue.
    LastReceiveReached(QpNumber),
    /// A shared receive queue broke.
    SrqError(SrqTag),
    /// A shared receive queue fell below the limit it was armed with.
    SrqLimit(SrqTag),
    /// A port became active.
    PortActive(PortNumber),
    /// A port lost its link.
    PortDown(PortNumber),
    /// A port's LID, GIDs, partitions or subnet manager changed.
    PortChanged(PortNumber),
    /// The device is of no further use.
    DeviceFatal,
    /// An event that needs no action, by its `ibv_event_type` value.
    Other(u32),
}
