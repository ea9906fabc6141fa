//! Sending Open MPI's fragments. A send is over only when its bytes have left this process.

use std::slice;

use btl::{Error, Peer, Tag};

use crate::fragment::Fragment;
use crate::host::{self, Code, Convertor, EndpointId, Module};
use crate::state::{Callback, STATE, State, Work};

/// Sends a header and the convertor's bytes with no copy in between, if they can leave at once.
///
/// # Safety
///
/// `header` and the convertor must have as many bytes as their lengths say.
#[unsafe(no_mangle)]
unsafe extern "C" fn rs_sendi(
    _: *mut Module,
    to: EndpointId,
    convertor: *mut Convertor,
    header: *const u8,
    header_len: usize,
    data_len: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    fragment: *mut Fragment,
) -> Code {
    // SAFETY: the caller's promise. With no data there may be no convertor.
    let parts = unsafe {
        let data = match data_len {
            0 => header,
            _ => host::rs_host_contiguous(convertor),
        };
        (!data.is_null() && !header.is_null()).then(|| {
            [
                slice::from_raw_parts(header, header_len),
                slice::from_raw_parts(data, data_len),
            ]
        })
    };
    if let Some(parts) = parts
        && STATE.lock().send_now(to, tag, parts)
    {
        return Code::SUCCESS;
    }
    if !fragment.is_null() {
        // SAFETY: it is the caller's place for the descriptor that it will fill and send instead.
        unsafe { fragment.write(Fragment::new(header_len + data_len, flags)) };
    }
    Code::BUSY
}

#[unsafe(no_mangle)]
extern "C" fn rs_send(_: *mut Module, to: EndpointId, fragment: Fragment, tag: u8) -> Code {
    let mut state = STATE.lock();
    let Some((peer, endpoint)) = state.tables.endpoint(to) else {
        return Code::UNREACHABLE;
    };
    if !endpoint.is_clear() {
        state.tables.enqueue(peer, Work::Send(fragment, tag));
    } else if let Some(fragment) = state.send(peer, fragment, tag) {
        drop(state);
        fragment.complete(to, None);
        return Code::DONE;
    }
    Code::SUCCESS
}

impl State {
    #[inline(always)]
    fn send_now(&mut self, to: EndpointId, tag: u8, parts: [&[u8]; 2]) -> bool {
        self.tables.endpoint(to).is_some_and(|(peer, endpoint)| {
            endpoint.is_clear() && self.node.send_now(peer, Tag::new(tag.into()), parts)
        })
    }

    /// Gives the fragment back if it has left. Otherwise its callback will come.
    fn send(&mut self, peer: Peer, fragment: Fragment, tag: u8) -> Option<Fragment> {
        let sent = self.node.send(peer, Tag::new(tag.into()), fragment.bytes());
        match sent.and_then(|()| self.node.is_sent(peer)) {
            Ok(true) => return Some(fragment),
            Ok(false) => self.tables.busy_endpoint(peer)?.leaving = Some(fragment),
            Err(error) if error.is_would_block() => {
                self.tables.put_back(peer, Work::Send(fragment, tag));
            }
            Err(error) => {
                self.tables.fail(peer, &error);
                self.complete(peer, fragment, Code::UNREACHABLE);
            }
        }
        None
    }

    fn complete(&mut self, peer: Peer, fragment: Fragment, code: Code) {
        let sent = Callback::Sent(fragment, EndpointId::of(peer), code);
        self.tables.callbacks.push_back(sent);
    }

    /// Completes what has left, and offers the node what waits.
    #[inline(never)]
    pub(crate) fn serve_busy(&mut self) {
        for at in 0..self.tables.busy.len() {
            let peer = self.tables.busy[at];
            self.complete_leaving(peer);
            while let Some(endpoint) = self.tables.endpoints.get_mut(peer)
                && endpoint.leaving.is_none()
                && let Some(work) = endpoint.waiting.pop_front()
            {
                let others = endpoint.waiting.len();
                match work {
                    Work::Send(fragment, tag) => {
                        if let Some(sent) = self.send(peer, fragment, tag) {
                            self.complete(peer, sent, Code::SUCCESS);
                        }
                    }
                    Work::Transfer(operation) => self.start(peer, operation),
                }
                if (self.tables.endpoints.get(peer)).is_some_and(|it| it.waiting.len() > others) {
                    break;
                }
            }
        }
        self.tables.drop_idle();
    }

    fn complete_leaving(&mut self, peer: Peer) {
        let endpoint = self.tables.endpoints.get_mut(peer);
        let Some(endpoint) = endpoint.filter(|it| it.leaving.is_some()) else {
            return;
        };
        let outcome = self.node.is_sent(peer);
        if let Some(fragment) = endpoint.leaving.take_if(|_| !matches!(outcome, Ok(false))) {
            let code = match outcome {
                Ok(_) => Code::SUCCESS,
                // The peer has finalized. If it missed the fragment, closing the node says so.
                Err(Error::PeerLeft { .. }) => Code::SUCCESS,
                Err(error) => {
                    self.tables.fail(peer, &error);
                    Code::UNREACHABLE
                }
            };
            self.complete(peer, fragment, code);
        }
    }
}
