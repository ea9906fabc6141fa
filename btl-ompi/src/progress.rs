//! Polling the node, and telling Open MPI what has happened.

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use btl::Event;

use crate::state::{STATE, Tables};
use crate::transfer::GET_REQUEST;

/// Returns how many callbacks it has run.
#[unsafe(no_mangle)]
extern "C" fn rs_progress() -> c_int {
    let Some(mut guard) = STATE.try_lock() else {
        return 0;
    };
    let state = &mut *guard;
    // It fails only in a forked child, which has nothing to receive.
    let _ = state.node.progress(
        #[inline(always)]
        |event| state.tables.note(event),
    );
    if !state.tables.busy.is_empty() {
        state.serve_busy();
    }

    let mut count = 0;
    for _ in 0..guard.tables.callbacks.len() {
        let Some(callback) = guard.tables.callbacks.pop_front() else {
            break;
        };
        drop(guard);
        callback.run();
        (guard, count) = (STATE.lock(), count + 1);
    }
    if !guard.tables.inbox.is_empty() && guard.tables.inbox.begin() {
        while let Some(message) = guard.tables.inbox.lend() {
            drop(guard);
            message.deliver();
            (guard, count) = (STATE.lock(), count + 1);
            guard.tables.inbox.give_back();
        }
    }
    count
}

impl Tables {
    #[inline(always)]
    pub(crate) fn note(&mut self, event: Event<'_>) {
        // A message has nothing to drop. If it were moved or dropped, it would be built in memory.
        let event = ManuallyDrop::new(event);
        let Event::Message(message) = &*event else {
            return self.note_other(ManuallyDrop::into_inner(event));
        };
        match u8::try_from(message.tag().get()) {
            Ok(tag) => self.inbox.push(message.peer(), tag, message.data()),
            Err(_) if message.tag() == GET_REQUEST => {
                self.on_get_request(message.peer(), message.data())
            }
            Err(_) => self.on_get_reply(message.header(), message.data()),
        }
    }

    #[inline(never)]
    fn note_other(&mut self, event: Event<'_>) {
        match event {
            Event::Incoming(incoming) => self.on_incoming(incoming),
            Event::Completed(completion) => self.on_completion(completion),
            Event::Admitted(peer) => _ = self.admit(peer),
            Event::Left(peer) => self.end_transfers_with(peer),
            Event::Lost { peer, error, .. } => {
                self.fail(peer, &error);
                self.end_transfers_with(peer);
            }
            Event::Dropped { peer, error, .. } | Event::Refused { peer, error, .. } => {
                self.fail(peer, &error);
            }
            // Closing the node reports what a peer has left without.
            _ => {}
        }
    }
}
