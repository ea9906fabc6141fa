//! A put, get or atomic as data, and the table of those in flight.

use std::collections::BTreeMap;
use std::ffi::c_void;

use btl::{Buffer, RegionKey};

use crate::host::{self, Code, EndpointId, Module};

pub(crate) type CompletionFn = unsafe extern "C" fn(
    *mut Module,
    EndpointId,
    *mut u8,
    *const c_void,
    *mut c_void,
    *mut c_void,
    Code,
);

/// How Open MPI wants to hear of a transfer's end.
pub(crate) struct Completion {
    pub(crate) to: EndpointId,
    /// The local bytes. A fetching atomic leaves the word's previous value here.
    pub(crate) local: *mut u8,
    /// The local registration, which is only handed back to the callback.
    pub(crate) handle: *const c_void,
    pub(crate) callback: Option<CompletionFn>,
    pub(crate) context: *mut c_void,
    pub(crate) data: *mut c_void,
}

impl Completion {
    /// Leaves an atomic's result where it was asked for.
    pub(crate) fn store(&self, previous: Option<u64>) {
        if let Some(previous) = previous.filter(|_| !self.local.is_null()) {
            // SAFETY: a fetching atomic's caller has given these 8 bytes for its result.
            unsafe { self.local.cast::<u64>().write_unaligned(previous) };
        }
    }

    pub(crate) fn report(self, code: Code) {
        let Self {
            to,
            local,
            handle,
            callback,
            context,
            data,
        } = self;
        if let Some(callback) = callback {
            // SAFETY: these are the arguments that Open MPI gave with the callback.
            unsafe { callback(host::module(), to, local, handle, context, data, code) }
        }
    }
}

/// A transfer's number, which is the context of its operation. None has 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(pub(crate) u64);

struct Transfer {
    /// It is taken when the transfer ends.
    completion: Option<Completion>,
    /// Where an answer is to land, until the node has that.
    landing: Option<Buffer>,
}

/// The transfers whose callbacks have not returned.
#[derive(Default)]
pub(crate) struct Transfers {
    all: BTreeMap<Serial, Transfer>,
    last: Serial,
}

impl Transfers {
    pub(crate) fn insert(&mut self, completion: Completion, landing: Option<Buffer>) -> Serial {
        self.last.0 += 1;
        let completion = Some(completion);
        self.all.insert(
            self.last,
            Transfer {
                completion,
                landing,
            },
        );
        self.last
    }

    pub(crate) fn remove(&mut self, serial: Serial) {
        self.all.remove(&serial);
    }

    pub(crate) fn last(&self) -> Serial {
        self.last
    }

    pub(crate) fn are_over_up_to(&self, last: Serial) -> bool {
        self.all.keys().next().is_none_or(|&first| first > last)
    }

    /// `None` once the transfer has ended.
    pub(crate) fn completion(&self, serial: Serial) -> Option<&Completion> {
        self.all.get(&serial)?.completion.as_ref()
    }

    /// Ends a transfer. Only the first call returns its completion.
    pub(crate) fn take_completion(&mut self, serial: Serial) -> Option<Completion> {
        self.all.get_mut(&serial)?.completion.take()
    }

    /// The transfers with this peer that have not ended.
    pub(crate) fn open_with(&self, to: EndpointId) -> Vec<Serial> {
        let is_open = |serial: &Serial| self.completion(*serial).is_some_and(|it| it.to == to);
        self.all.keys().copied().filter(is_open).collect()
    }

    /// The transfer that an answer with this header is for, and its landing unless the node has it.
    pub(crate) fn answered(&mut self, header: &[u8]) -> Option<(Serial, Option<Buffer>)> {
        let serial = Serial(u64::from_ne_bytes(header.try_into().ok()?));
        Some((serial, self.all.get_mut(&serial)?.landing.take()))
    }
}

pub(crate) enum Operation {
    At(Serial, Box<(RegionKey, u64)>, Action),
    /// An address and a length.
    GetRequest(Serial, u64, u64),
    GetReply(Serial, Buffer),
}

pub(crate) enum Action {
    Put(Buffer),
    Get(Buffer),
    Add(u64),
    CompareSwap { expected: u64, new: u64 },
}
