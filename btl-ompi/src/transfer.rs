//! Puts, gets and atomics, from their start to their callback.
//!
//! With a key they are the node's own operations. A get with no key asks the owner, who answers with
//! a message from the one buffer into the other. That is the faster way wherever the transport does
//! not read the owner's memory by itself.

use std::ptr;

use btl::{Access, Buffer, Error, Incoming, Peer, Tag};

use crate::host::{Code, EndpointId};
use crate::memory::RemoteHandle;
use crate::operation::{Action, Completion, Operation, Serial};
use crate::state::{Callback, State, Tables, Work};

/// Three words: the asker's serial, an address and a length. Open MPI's own tags are below these.
pub(crate) const GET_REQUEST: Tag = Tag::new(256);
/// The bytes, with that serial as their header.
const GET_REPLY: Tag = Tag::new(257);

/// With this much waiting for a peer, a put is refused, and its caller polls and tries again. A get
/// is not, since ob1 would soon give up on it.
const MAX_WAITING: usize = 1024;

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
        if let Some(completion) = self.transfers.take_completion(serial) {
            (self.callbacks).push_back(Callback::Transferred(serial, completion, code));
        }
    }

    pub(crate) fn on_incoming(&mut self, incoming: Incoming<'_>) {
        if let Some((_, Some(landing))) = self.transfers.answered(incoming.header()) {
            incoming.land_in(landing);
        }
    }

    #[inline(never)]
    pub(crate) fn on_get_request(&mut self, from: Peer, request: &[u8]) {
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
    pub(crate) fn on_get_reply(&mut self, header: &[u8], data: &[u8]) {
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
        if let Some(completion) = self.transfers.completion(serial) {
            completion.store(done.previous);
            self.end(serial, done.result.map_or(Code::ERROR, |()| Code::SUCCESS));
        }
    }

    /// Fails the gets that a peer which is gone will never answer.
    pub(crate) fn end_transfers_with(&mut self, peer: Peer) {
        for serial in self.transfers.open_with(EndpointId::of(peer)) {
            self.end(serial, Code::UNREACHABLE);
        }
    }
}
