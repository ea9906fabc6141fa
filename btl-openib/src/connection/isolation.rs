//! Keeps a service's client out of all memory but what is opened to it.
//!
//! A device checks a remote key only against the protection domain, and keys can be guessed. So the
//! queue pair that takes a client's reads and writes has a domain of its own, in which memory is
//! registered to the exact byte and only while it is offered or exported. The client's class queue
//! pairs share the device's domain and buffers, and accept nothing but sends.

use std::collections::HashMap;

use btl::transport::{Cause, RegionId};

use crate::device::{Device, Domain, Registered};
use crate::verbs::{Access, Piece, Remote, Verbs};

/// The device's shared buffers are in another domain, so each client has this many bounce buffers.
const STAGES: u8 = 8;
pub(super) const STAGE_LEN: usize = 4096;

pub(crate) struct Isolation<V: Verbs> {
    pub(crate) regions: HashMap<RegionId, Registered<V>>,
    /// Only the first rail has any.
    stages: Option<Registered<V>>,
    free: Vec<u8>,
    flush_bytes: Option<Registered<V>>,
    pub(crate) domain: Domain<V>,
}

/// One of an [`Isolation`]'s buffers.
pub(super) struct OwnStage(u8);

impl<V: Verbs> Isolation<V> {
    pub(super) fn new(device: &Device<V>, is_first_rail: bool) -> Result<Self, Cause> {
        let domain = device.domain.sibling(&device.context)?;
        let len = usize::from(STAGES) * STAGE_LEN;
        let stages = is_first_rail.then(|| domain.allocate(len, Access::LOCAL_WRITE, "a client"));
        Ok(Self {
            regions: HashMap::new(),
            stages: stages.transpose()?,
            free: (0..STAGES).filter(|_| is_first_rail).collect(),
            flush_bytes: None,
            domain,
        })
    }

    /// See [`Device::flush_bytes`].
    pub(super) fn flush_bytes(&mut self) -> Result<(Remote, Piece), Cause> {
        self.domain.flush_bytes(&mut self.flush_bytes)
    }

    pub(super) fn lend(&mut self) -> Option<OwnStage> {
        self.free.pop().map(OwnStage)
    }

    pub(super) fn take_back(&mut self, stage: OwnStage) {
        self.free.push(stage.0);
    }

    /// The stage's bytes, and how the device names them. It must not be in a posted request.
    pub(super) fn bytes(&mut self, stage: &OwnStage) -> (&mut [u8], Piece) {
        let stages = self.stages.as_ref().expect("a stage was lent from them");
        let offset = usize::from(stage.0) * STAGE_LEN;
        // SAFETY: `at` checks the range, which is mapped and initialised. No peer has a key to it,
        // and the device touches it only for a request, during which its chunk holds the stage.
        let bytes =
            unsafe { std::slice::from_raw_parts_mut(stages.at(offset, STAGE_LEN), STAGE_LEN) };
        (bytes, stages.piece(offset, STAGE_LEN))
    }
}
