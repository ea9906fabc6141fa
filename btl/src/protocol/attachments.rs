//! The regions of one peer that this node is attached to, within a limit on their number.

use std::collections::BTreeMap;
use std::ops::Bound;

use super::Violation;
use super::frame::{Denial, Frame, Grant};
use super::frame_queue::FrameQueue;
use crate::region::Name;
use crate::transport::Import;

/// This node's way into one region of a peer, or into the part that a narrowed key covers.
pub(super) enum Window {
    Attaching,
    Denied(Denial),
    Open(Box<Open>),
}

pub(super) struct Open {
    pub(super) grant: Grant,
    /// `None` until the transport has seen the ticket.
    pub(super) import: Option<Import>,
    pub(super) in_flight: usize,
    pub(super) revoked: bool,
    /// Whether it was used since the search for one to close last passed it.
    pub(super) is_recent: bool,
}

#[derive(Default)]
pub(super) struct Windows {
    table: BTreeMap<Name, Window>,
    /// Where that search goes on.
    closed_last: Option<Name>,
}

impl Windows {
    pub(super) fn get(&self, name: Name) -> Option<&Window> {
        self.table.get(&name)
    }

    #[inline]
    pub(super) fn get_mut(&mut self, name: Name) -> Option<&mut Window> {
        self.table.get_mut(&name)
    }

    pub(super) fn forget(&mut self, name: Name) {
        self.table.remove(&name);
    }

    /// Notes an attachment that is asked for, after closing windows to stay within `limit`.
    pub(super) fn begin(&mut self, name: Name, limit: usize, control: &mut FrameQueue) {
        while self.table.len() >= limit
            && let Some(idle) = self.find_idle()
        {
            self.closed_last = Some(idle);
            self.close(idle, control);
        }
        self.table.insert(name, Window::Attaching);
    }

    /// The clock algorithm: takes the first that has not been used since the hand last passed it.
    fn find_idle(&mut self) -> Option<Name> {
        let after = self.closed_last.map_or(Bound::Unbounded, Bound::Excluded);
        [after, Bound::Unbounded, Bound::Unbounded]
            .into_iter()
            .find_map(|from| {
                let mut windows = self.table.range_mut((from, Bound::Unbounded));
                windows.find_map(|(&name, window)| match window {
                    Window::Open(open) if open.in_flight == 0 => {
                        (!std::mem::take(&mut open.is_recent)).then_some(name)
                    }
                    _ => None,
                })
            })
    }

    fn close(&mut self, name: Name, control: &mut FrameQueue) {
        self.table.remove(&name);
        control.push_frame(Frame::Detached(name));
    }

    pub(super) fn on_attached(
        &mut self,
        name: Name,
        answer: Result<Grant, Denial>,
    ) -> Result<(), Violation> {
        let Some(window @ Window::Attaching) = self.table.get_mut(&name) else {
            return Err(Violation::Unexpected("grant"));
        };
        *window = answer.map_or_else(Window::Denied, |grant| {
            Window::Open(Box::new(Open {
                grant,
                import: None,
                in_flight: 0,
                revoked: false,
                is_recent: false,
            }))
        });
        Ok(())
    }

    /// A window that is not open was closed while the revocation was on its way.
    pub(super) fn on_revoke(&mut self, name: Name, control: &mut FrameQueue) {
        self.update(name, control, |open| open.revoked = true);
    }

    /// An operation through the window is no longer in flight.
    pub(super) fn leave(&mut self, name: Name, control: &mut FrameQueue) {
        self.update(name, control, |open| open.in_flight -= 1);
    }

    fn update(&mut self, name: Name, control: &mut FrameQueue, change: impl FnOnce(&mut Open)) {
        if let Some(Window::Open(open)) = self.table.get_mut(&name) {
            change(open);
            if open.revoked && open.in_flight == 0 {
                self.close(name, control);
            }
        }
    }
}
