//! Spare rails that fail while their peer lives on.
//!
//! The end that notices stops using the rail, and says over the main connection how many bytes it
//! had read from it. The other end does the same in answer. Each then sends again what it had put
//! on the rail beyond the other's count, so every byte lands exactly once.

use std::os::fd::OwnedFd;
use std::time::Instant;

use btl::transport::Cause;
use btl::transport::connect::Lane;
use btl::{Rail, RailState};

use super::Endpoint;
use crate::bulk::Position;
use crate::connection::{Connection, Shared};
use crate::record::Notice;
use crate::{TcpError, socket, stall};

/// Why a spare rail is dropped.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("{0}")]
    Unconnected(Cause),
    #[error(
        "nothing that the peer sent on it has arrived for {:?}; if short packets pass there, check its MTU",
        stall::LIMIT
    )]
    Stalled,
    #[error("the peer's host has stopped answering on it")]
    Silent,
    #[error("it was reset, or the peer has given it up")]
    Ended,
    #[error("{0}")]
    Other(TcpError),
}

impl From<TcpError> for Fault {
    fn from(error: TcpError) -> Self {
        match error {
            TcpError::Closed => Self::Ended,
            TcpError::Silent { .. } => Self::Silent,
            error => Self::Other(error),
        }
    }
}

/// A spare rail that this end has dropped.
#[derive(Debug)]
pub(crate) struct Loss {
    lane: Lane,
    pub(crate) interface: String,
    pub(crate) fault: Fault,
    pub(crate) was_validated: bool,
    /// The peer may read spliced pages from it until it has dropped the rail too.
    socket: Option<OwnedFd>,
}

#[derive(Debug, Default)]
pub(super) struct Failover {
    /// The peer's notices that have been read and not yet handled.
    pub(super) notices: Vec<Notice>,
    /// The lanes that this end has dropped. None is used again.
    dropped: Vec<Lane>,
    /// The warning waits for the peer's answer, since the rails of a peer that has left or is lost
    /// fail too.
    unanswered: Vec<Loss>,
    /// The lanes that this end is calling, with their interfaces.
    called: Vec<(Lane, String)>,
    /// The rails that both ends have dropped.
    failed: Vec<Rail>,
    /// Where in the main connection's bytes the last report ends.
    report_end: u64,
}

impl Failover {
    pub(super) fn take_sockets(&mut self) -> impl Iterator<Item = OwnedFd> {
        self.unanswered.drain(..).filter_map(|loss| loss.socket)
    }
}

impl Endpoint {
    /// Sends a probe over a new spare rail, which takes no chunk until both probes have arrived.
    pub(crate) fn add_rail(&mut self, mut connection: Connection, shared: &mut Shared) {
        self.failover
            .called
            .retain(|it| it.0 != connection.poll_state.lane());
        if self
            .failover
            .dropped
            .contains(&connection.poll_state.lane())
        {
            return socket::abort(connection.close(shared));
        }
        connection.send_probe(shared);
        self.connections.push(connection);
        shared.schedule_report();
    }

    pub(crate) fn await_rail(&mut self, lane: Lane, interface: String) {
        self.failover.called.push((lane, interface));
    }

    pub(crate) fn rails(&self, shared: &Shared) -> Vec<Rail> {
        let connections = self
            .connections
            .iter()
            .enumerate()
            .map(|(index, connection)| {
                let state = match index == 0 || connection.has_passed_probe() {
                    true => RailState::Working,
                    false => RailState::Testing,
                };
                Rail::new(shared.traffic.interface(connection.interface), state)
            });
        let called = self.failover.called.iter().map(|it| &it.1);
        let open = called.chain(self.failover.unanswered.iter().map(|it| &it.interface));
        let open = open.map(|interface| Rail::new(interface, RailState::Testing));
        (connections
            .chain(open)
            .chain(self.failover.failed.iter().cloned()))
        .collect()
    }

    /// Drops a rail that could not be connected.
    pub(crate) fn leave_out_rail(&mut self, lane: Lane, cause: Cause, shared: &mut Shared) {
        let called = &mut self.failover.called;
        let Some((_, interface)) = called.extract_if(.., |it| it.0 == lane).next() else {
            return;
        };
        self.failover.unanswered.push(Loss {
            lane,
            interface,
            fault: Fault::Unconnected(cause),
            was_validated: false,
            socket: None,
        });
        self.announce_drop(lane, 0, shared);
    }

    pub(super) fn drop_rail(&mut self, lane: Lane, fault: Fault, shared: &mut Shared) {
        let Some(index) = self.index_of(lane) else {
            // It is dropped already, or the handshake has ended only at the peer's side.
            return self.announce_drop(lane, 0, shared);
        };
        let mut connection = self.connections.remove(index);
        self.announce_drop(lane, connection.bytes_read, shared);
        self.failover.unanswered.push(Loss {
            lane,
            interface: shared.traffic.interface(connection.interface).to_owned(),
            fault,
            was_validated: connection.is_validated(),
            socket: Some(connection.abandon(&mut self.bulk, shared)),
        });
        // The other rails may have left the next chunk to this one.
        self.can_serve = self.bulk.is_serving();
    }

    fn announce_drop(&mut self, lane: Lane, bytes_read: u64, shared: &mut Shared) {
        if !self.failover.dropped.contains(&lane) {
            self.failover.dropped.push(lane);
            self.notify(Notice::Dropped(lane, bytes_read), shared);
        }
    }

    /// Notices are few, so they bypass the check for room.
    fn notify(&mut self, notice: Notice, shared: &mut Shared) {
        if self.main().broken.is_none() {
            let (header, fields) = notice.encode();
            self.send(header, &fields, false, shared);
        }
    }

    /// Reports each spare rail on which bytes wait, and schedules the next report if there is one.
    pub(crate) fn report_rails(&mut self, shared: &mut Shared) {
        // Reports must not pile up for a paused peer.
        let last_has_left = self.connections[0].bytes_written >= self.failover.report_end;
        for index in 1..self.connections.len() {
            let connection = &mut self.connections[index];
            if connection.has_delivered(connection.bytes_taken()) {
                continue;
            }
            shared.schedule_report();
            if last_has_left {
                let notice = Notice::Sent(connection.poll_state.lane(), connection.bytes_taken());
                self.notify(notice, shared);
                self.failover.report_end = self.main().bytes_taken();
            }
        }
    }

    pub(super) fn handle_notices(&mut self, shared: &mut Shared, mut warn: impl FnMut(&Loss)) {
        for notice in std::mem::take(&mut self.failover.notices) {
            match notice {
                Notice::Sent(lane, sent) => {
                    if self.has_stalled(lane, sent) {
                        self.drop_rail(lane, Fault::Stalled, shared);
                    }
                }
                Notice::Dropped(lane, offset) => {
                    self.drop_rail(lane, Fault::Ended, shared);
                    self.bulk.resend(Position { lane, offset });
                    self.can_serve = self.bulk.is_serving();
                    for loss in self
                        .failover
                        .unanswered
                        .extract_if(.., |it| it.lane == lane)
                    {
                        warn(&loss);
                        loss.socket.into_iter().for_each(socket::abort);
                        let state = RailState::Failed(loss.fault.into());
                        self.failover.failed.push(Rail::new(loss.interface, state));
                    }
                }
            }
        }
    }

    fn has_stalled(&mut self, lane: Lane, sent: u64) -> bool {
        self.index_of(lane).is_some_and(|index| {
            let connection = &mut self.connections[index];
            // With input left unread, it may be this side's shut window that holds the rest back.
            let owes = connection.bytes_read < sent && socket::unread(&connection.socket) == 0;
            // The kernel retransmits by real time, even if the node's clock is a manual one.
            connection
                .stall
                .is_fatal(connection.bytes_read, owes, Instant::now())
        })
    }
}
