//! What a rank of a stress run makes of each event.

use btl::{Completion, Event, Message, Peer};

use super::Stress;
use super::link::Phase;
use super::verdict::Tally;
use super::wire::{self, ACK, DATA, END, End, PAUSE, PAUSED, TALLY};
use crate::failure::Failure;

impl Stress<'_> {
    #[inline]
    pub(super) fn handle(&mut self, event: Event<'_>) {
        match event {
            Event::Message(message) if message.tag() == DATA => {
                let link = &mut self.links[self.places[message.peer().index()]];
                link.check(message.data(), &mut self.shared.tally);
            }
            event => self.handle_other(event),
        }
    }

    #[inline(never)]
    fn handle_other(&mut self, event: Event<'_>) {
        match event {
            Event::Message(message) => self.obey(&message),
            Event::Incoming(incoming) if self.shared.random.bool() => {
                let buffer = vec![0; incoming.len()];
                incoming.land_in(buffer);
            }
            Event::Completed(completion) => self.complete(completion),
            Event::Dropped { error, .. } | Event::Refused { error, .. } => {
                self.shared.note_error(error)
            }
            Event::Left(peer) => self.part(peer, Phase::Paused),
            Event::Deleted { peer, result, .. } => {
                match result {
                    Ok(()) => self.part(peer, Phase::Deleting),
                    Err(error) => self.lose_peer(peer, error.to_string()),
                };
            }
            Event::Lost { peer, error, .. } => self.lose_peer(peer, error.to_string()),
            _ => {}
        }
    }

    /// `None` for a handle that has been replaced.
    fn place(&self, peer: Peer) -> Option<usize> {
        let place = *self.places.get(peer.index())?;
        (self.links[place].peer == peer).then_some(place)
    }

    fn lose_peer(&mut self, peer: Peer, cause: String) {
        if let Some(place) = self.place(peer) {
            self.lose(place, cause);
        }
    }

    fn part(&mut self, peer: Peer, agreed: Phase) {
        match self.place(peer).map(|place| &mut self.links[place].phase) {
            Some(phase) if *phase == agreed => *phase = Phase::Parted,
            _ => self.lose_peer(peer, "it left in the middle of the run".into()),
        }
    }

    fn obey(&mut self, message: &Message<'_>) {
        let link = &mut self.links[self.places[message.peer().index()]];
        match (message.tag(), wire::unpack(message.data()), link.phase) {
            (ACK, Some([count, _]), _) if (link.acknowledged..=link.sent).contains(&count) => {
                link.acknowledged = count;
            }
            (PAUSE, _, Phase::Open) => link.phase = Phase::Pausing,
            (PAUSED, _, Phase::Asked) => link.phase = Phase::Granted,
            (END, Some([messages, additions]), _) => {
                link.their_end = Some(End {
                    messages,
                    additions,
                })
            }
            (TALLY, ..) if link.their_tally.is_none() => {
                link.their_tally = Some(Tally::decode(message.data()));
            }
            _ => self.shared.failure = Some(Failure::Unexpected(format!("{message:?}"))),
        }
    }

    fn complete(&mut self, completion: Completion) {
        let Some(place) = completion.peer.and_then(|peer| self.place(peer)) else {
            self.shared.failure = Some(Failure::Unexpected(format!("{completion:?}")));
            return;
        };
        let (link, shared) = (&mut self.links[place], &mut self.shared);
        link.in_flight -= 1;
        match link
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
