//! What a rank of a stress run makes of each event.

use btl::{Completion, Event, Message, Peer};

use super::Stress;
use super::partner::Phase;
use super::verdict::Tally;
use super::wire::{self, ACK, DATA, END, End, PAUSE, PAUSED, TALLY};
use crate::failure::Failure;

impl Stress<'_> {
    #[inline]
    pub(super) fn handle(&mut self, event: Event<'_>) {
        match event {
            Event::Message(message) if message.tag() == DATA => {
                let partner = &mut self.partners[self.positions[message.peer().index()]];
                partner.check(message.data(), &mut self.shared.tally);
            }
            event => self.handle_other(event),
        }
    }

    #[inline(never)]
    fn handle_other(&mut self, event: Event<'_>) {
        match event {
            Event::Message(message) => self.on_control_message(&message),
            Event::Incoming(incoming) if self.shared.random.bool() => {
                let buffer = vec![0; incoming.len()];
                incoming.land_in(buffer);
            }
            Event::Completed(completion) => self.complete(completion),
            Event::Dropped { error, .. } | Event::Refused { error, .. } => {
                self.shared.note_error(error)
            }
            Event::Left(peer) => self.on_deleted(peer, Phase::Paused),
            Event::Deleted { peer, result, .. } => {
                match result {
                    Ok(()) => self.on_deleted(peer, Phase::Deleting),
                    Err(error) => self.lose_peer(peer, error.to_string()),
                };
            }
            Event::Lost { peer, error, .. } => self.lose_peer(peer, error.to_string()),
            _ => {}
        }
    }

    /// `None` for a handle that has been replaced.
    fn position(&self, peer: Peer) -> Option<usize> {
        let position = *self.positions.get(peer.index())?;
        (self.partners[position].peer == peer).then_some(position)
    }

    fn lose_peer(&mut self, peer: Peer, cause: String) {
        if let Some(position) = self.position(peer) {
            self.lose(position, cause);
        }
    }

    fn on_deleted(&mut self, peer: Peer, agreed: Phase) {
        match self
            .position(peer)
            .map(|position| &mut self.partners[position].phase)
        {
            Some(phase) if *phase == agreed => *phase = Phase::Deleted,
            _ => self.lose_peer(peer, "it left in the middle of the run".into()),
        }
    }

    fn on_control_message(&mut self, message: &Message<'_>) {
        let partner = &mut self.partners[self.positions[message.peer().index()]];
        match (message.tag(), wire::unpack(message.data()), partner.phase) {
            (ACK, Some([count, _]), _)
                if (partner.acknowledged..=partner.sent).contains(&count) =>
            {
                partner.acknowledged = count;
            }
            (PAUSE, _, Phase::Open) => partner.phase = Phase::Pausing,
            (PAUSED, _, Phase::Asked) => partner.phase = Phase::Granted,
            (END, Some([messages, additions]), _) => {
                partner.their_end = Some(End {
                    messages,
                    additions,
                })
            }
            (TALLY, ..) if partner.their_tally.is_none() => {
                partner.their_tally = Some(Tally::decode(message.data()));
            }
            _ => self.shared.failure = Some(Failure::Unexpected(format!("{message:?}"))),
        }
    }

    fn complete(&mut self, completion: Completion) {
        let Some(position) = completion.peer.and_then(|peer| self.position(peer)) else {
            self.shared.failure = Some(Failure::Unexpected(format!("{completion:?}")));
            return;
        };
        let (partner, shared) = (&mut self.partners[position], &mut self.shared);
        partner.in_flight -= 1;
        match partner
            .cycle
            .as_mut()
            .and_then(|cycle| cycle.finish(&completion))
        {
            Some(is_right) if completion.result.is_ok() => {
                shared.tally.one_sided += 1;
                shared.tally.corrupt += u64::from(!is_right);
            }
            Some(_) => {}
            None => shared.bytes_in_flight -= completion.buffer.len().min(shared.bytes_in_flight),
        }
        if let Err(error) = completion.result {
            shared.note_error(error);
        }
    }
}
