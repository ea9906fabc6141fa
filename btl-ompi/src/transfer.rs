//! Puts, gets and atomics, from their start to their callback.
//!
//! With a key they are the node's own operations. A get with no key asks the owner, who answers with
//! a message from the one buffer into the other. That is the faster way wherever the transport does
//! not read the owner's memory by itself.

use std::collections::BTreeMap;
use std::ptr;

use btl::{Access, Buffer, Error, Incoming, Peer, RegionKey, Tag};

use crate::host::{Code, EndpointId};
use crate::memory::RemoteHandle;
use crate::rdma::Completion;
use crate::state::{Callback, State, Tables, Work};

/// Three words: the asker's serial, an address and a length. Open MPI's own tags are below these.
pub(crate) const GET_REQUEST: Tag = Tag::new(256);
/// The bytes, with that serial as their header.
const GET_REPLY: Tag = Tag::new(257);

/// With this much waiting for a peer, a put is refused, and its caller polls and tries again. A get
/// is not, since ob1 would soon give up on it.
const MAX_WAITING: usize = 1024;

/// A transfer's number, which is the context of its operation. None has 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Serial(u64);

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

    /// The transfer that an answer with this header is for, and its landing unless the node has it.
    fn answered(&mut self, header: &[u8]) -> Option<(Serial, Option<Buffer>)> {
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

impl State {
    pub(crate) fn begin(
        &mut self,
        completion: Completion,
        remote: &RemoteHandle,
        address: u64,
        action: Action,
    ) -> Code {
        let Some((peer, endpoint)) = self.tables.endpoint(completion.to) else {
            return Code::UNREACHABLE;
        };
        let (is_clear, is_full) = (endpoint.is_clear(), endpoint.waiting.len() >= MAX_WAITING);
        let transfers = &mut self.tables.transfers;
        let operation = match action {
            Action::Put(_) if is_full => return Code::OUT_OF_RESOURCE,
            Action::Get(landing) if !remote.has_key() => {
                let len = landing.len() as u64;
                Operation::GetRequest(transfers.insert(completion, Some(landing)), address, len)
            }
            action => match remote.locate(address) {
                Some(place) => {
                    Operation::At(transfers.insert(completion, None), place.into(), action)
                }
                None => return Code::ERROR,
            },
        };
        match is_clear {
            true => self.start(peer, operation),
            false => self.tables.enqueue(peer, Work::Transfer(operation)),
        }
        Code::SUCCESS
    }

    /// Hands an operation to the node, or puts it first among what waits.
    pub(crate) fn start(&mut self, peer: Peer, operation: Operation) {
        match self.try_start(peer, operation) {
            Ok(()) => {}
            Err((error, operation)) if error.is_would_block() => {
                self.tables.put_back(peer, Work::Transfer(operation));
            }
            Err((error, operation)) => {
                self.tables.fail(peer, &error);
                if let Operation::At(serial, ..) | Operation::GetRequest(serial, ..) = operation {
                    self.tables.end(serial, Code::ERROR);
                }
            }
        }
    }

    #[allow(clippy::result_large_err, reason = "the operation is tried again")]
    fn try_start(&mut self, peer: Peer, operation: Operation) -> Result<(), (Error, Operation)> {
        match operation {
            Operation::At(serial, place, action) => {
                let (mut node, (key, at)) = (self.node.with_context(serial.0), &*place);
                let started = match action {
                    Action::Put(data) => (node.put(peer, key, *at, data))
                        .map_err(|it| (it.error, Action::Put(it.buffer))),
                    Action::Get(landing) => (node.get(peer, key, *at, landing))
                        .map_err(|it| (it.error, Action::Get(it.buffer))),
                    Action::Add(amount) => {
                        (node.fetch_add(peer, key, *at, amount)).map_err(|error| (error, action))
                    }
                    Action::CompareSwap { expected, new } => node
                        .compare_swap(peer, key, *at, expected, new)
                        .map_err(|error| (error, action)),
                };
                let again = |(error, action)| (error, Operation::At(serial, place, action));
                started.map(drop).map_err(again)
            }
            Operation::GetRequest(serial, address, len) => {
                let request = [serial.0, address, len];
                let sent = self
                    .node
                    .send(peer, GET_REQUEST, bytemuck::bytes_of(&request));
                sent.map_err(|error| (error, operation))
            }
            Operation::GetReply(serial, data) => {
                let header = serial.0.to_ne_bytes();
                let sent = self.node.send_with_header(peer, GET_REPLY, &header, data);
                (sent.map(drop)).map_err(|it| (it.error, Operation::GetReply(serial, it.buffer)))
            }
        }
    }
}

impl Tables {
    pub(crate) fn end(&mut self, serial: Serial, code: Code) {
        let transfer = self.transfers.all.get_mut(&serial);
        if let Some(completion) = transfer.and_then(|it| it.completion.take()) {
            (self.callbacks).push_back(Callback::Transferred(serial, completion, code));
        }
    }

    pub(crate) fn on_incoming(&mut self, incoming: Incoming<'_>) {
        if let Some((_, Some(landing))) = self.transfers.answered(incoming.header()) {
            incoming.land_in(landing);
        }
    }

    #[inline(never)]
    pub(crate) fn on_ask(&mut self, from: Peer, request: &[u8]) {
        let [serial, address, len]: [u64; 3] = bytemuck::pod_read_unaligned(request);
        let start = ptr::with_exposed_provenance_mut(address as usize);
        // SAFETY: ob1 has given the peer this range of a send's buffer, and keeps it until the peer
        // says that it has the bytes. Like ob1, this trusts the ranks of the job.
        let data = unsafe { Buffer::from_raw_parts(start, len as usize, Access::READ, ()) };
        self.enqueue(
            from,
            Work::Transfer(Operation::GetReply(Serial(serial), data)),
        );
    }

    #[inline(never)]
    pub(crate) fn on_answer(&mut self, header: &[u8], data: &[u8]) {
        if let Some((serial, landing)) = self.transfers.answered(header) {
            // An answer that is one frame is not announced.
            if let Some(mut landing) = landing {
                landing.copy_from_slice(data);
            }
            self.end(serial, Code::SUCCESS);
        }
    }

    pub(crate) fn on_completion(&mut self, done: btl::Completion) {
        // MPI windows ignore the status that their callback gets, so report the failure separately.
        if let (Some(peer), Err(error)) = (done.peer, &done.result) {
            self.fail(peer, error);
        }
        let serial = Serial(done.context);
        let transfer = self.transfers.all.get(&serial);
        if let Some(completion) = transfer.and_then(|it| it.completion.as_ref()) {
            completion.store(done.previous);
            self.end(serial, done.result.map_or(Code::ERROR, |()| Code::SUCCESS));
        }
    }

    /// Fails the gets that a peer which is gone will never answer.
    pub(crate) fn end_transfers_with(&mut self, peer: Peer) {
        let is_with = |it: &Completion| it.to == EndpointId::of(peer);
        let all = self.transfers.all.iter();
        let open = all.filter(|(_, it)| it.completion.as_ref().is_some_and(is_with));
        for serial in open.map(|it| *it.0).collect::<Vec<_>>() {
            self.end(serial, Code::UNREACHABLE);
        }
    }
}
