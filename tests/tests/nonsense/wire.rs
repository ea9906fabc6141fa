//! A transport whose frames in transit can be changed, dropped, repeated and made up.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use btl::transport::{
    Atomics, Cause, Component, Context, Done, EventFd, Exclusivity, Export, Import, Label, Limits,
    Module, OpenError, Proc, Reach, RegionId, Sink, Ticket, Volatile, Work,
};
use btl::{Access, Buffer, Node, OpId, Peer};

use super::play::{Choices, play};

/// Plays `input` over a [`Wire`].
pub(crate) fn tamper_with_frames(input: &[u8]) -> Vec<String> {
    let wire = Wire::default();
    wire.0.lock().unwrap().native = input.len().is_multiple_of(2);
    play(
        input,
        || Node::builder().with(wire.clone()),
        |choices| wire.tamper(choices),
    )
}

#[derive(Clone, Default)]
struct Wire(Arc<Mutex<Shared>>);

#[derive(Default)]
struct Shared {
    /// The frames on their way to each end.
    frames: [VecDeque<(Label, Vec<u8>)>; 2],
    opened: usize,
    /// Whether it offers and exports. It moves no bytes for those, and only says that it has.
    native: bool,
    fail_work: bool,
}

impl Wire {
    fn tamper(&self, choices: &mut Choices<'_>) {
        let shared = &mut *self.0.lock().unwrap();
        let frames = &mut shared.frames[choices.below(2)];
        let at = choices.below(frames.len());
        let any_label = |choices: &mut Choices<'_>| Label((choices.below(22) as u32) << 24);
        match (choices.below(10), frames.get_mut(at)) {
            (0, _) => shared.fail_work ^= true,
            (1, Some(_)) => drop(frames.remove(at)),
            (2, Some(frame)) => {
                let again = frame.clone();
                frames.push_back(again);
            }
            (3, Some((label, _))) => *label = any_label(choices),
            (4, Some((_, payload))) => payload.resize(choices.below(300), 0),
            (5..8, Some((_, payload))) => {
                let field = payload.iter_mut().skip(choices.below(57));
                field
                    .zip(choices.word().to_le_bytes())
                    .for_each(|(old, new)| *old = new);
            }
            _ => {
                let label = any_label(choices);
                let words = (0..choices.below(9)).flat_map(|_| choices.word().to_le_bytes());
                frames.insert(at, (label, words.collect()));
            }
        }
    }
}

impl Component for Wire {
    fn name(&self) -> &'static str {
        "wire"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::PROCESS
    }

    fn open(&self, _: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        let shared = &mut *self.0.lock().unwrap();
        shared.opened += 1;
        Ok(Box::new(End {
            wire: self.clone(),
            index: shared.opened - 1,
            native: shared.native,
            peer: None,
            connected: false,
            work: Vec::new(),
            silent: EventFd::new().unwrap(),
        }))
    }
}

struct End {
    wire: Wire,
    index: usize,
    native: bool,
    peer: Option<Peer>,
    connected: bool,
    work: Vec<(OpId, Work)>,
    silent: EventFd,
}

impl End {
    const ROOM: usize = 12;

    fn ticket(&self) -> Option<Ticket> {
        Ticket::new(b"ticket").filter(|_| self.native)
    }
}

fn landing(work: Work) -> Option<Buffer> {
    match work {
        Work::Get(landing) => Some(landing),
        _ => None,
    }
}

impl Module for End {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        self.peer = Some(procs[0].peer);
        Ok(vec![Ok(())])
    }

    fn del_procs(&mut self, _: &[Peer]) -> Vec<(OpId, Buffer)> {
        self.peer = None;
        let work = self.work.drain(..);
        work.filter_map(|(id, work)| Some((id, landing(work)?)))
            .collect()
    }

    fn connect(&mut self, _: Peer) {}

    fn send(&mut self, _: Peer, label: Label, payload: &[u8]) -> bool {
        let frames = &mut self.wire.0.lock().unwrap().frames[1 - self.index];
        let fits = frames.len() < Self::ROOM;
        frames.extend(fits.then(|| (label, payload.to_vec())));
        fits
    }

    fn is_drained(&mut self, _: Peer) -> bool {
        true
    }

    fn flush(&mut self, _: Peer) -> bool {
        true
    }

    fn poll_peer(&mut self, _: Peer, sink: &mut dyn Sink) {
        self.progress(sink);
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        let Some(peer) = self.peer else {
            return false;
        };
        if !std::mem::replace(&mut self.connected, true) {
            let mut limits = Limits::new(4096);
            (limits.eager_limit, limits.fetch_from, limits.fetches) = (256, 16 << 10, 2);
            limits.batch_size = 64;
            sink.connected(peer, limits);
        }
        let (frames, fail) = {
            let shared = &mut *self.wire.0.lock().unwrap();
            (
                std::mem::take(&mut shared.frames[self.index]),
                shared.fail_work,
            )
        };
        let busy = !frames.is_empty() || !self.work.is_empty();
        for (label, payload) in frames {
            sink.frame(peer, label, &payload);
        }
        if let Some((id, work)) = self.work.pop() {
            let done = match work {
                work if fail => Done::Failed(std::fmt::Error.into(), landing(work)),
                Work::Get(landing) => Done::Get(landing),
                Work::Put(_) => Done::Put,
                _ => Done::Atomic(0),
            };
            sink.finished(peer, id, done);
        }
        busy
    }

    fn service(&mut self, _: Instant, _: &mut dyn Sink) {}

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.silent.as_fd()
    }

    fn arm(&mut self) -> bool {
        false
    }

    fn offer(&mut self, _: Peer, _: OpId, _: Buffer) -> Option<Ticket> {
        self.ticket()
    }

    fn export(&mut self, _: Peer, _: RegionId, _: &Buffer<Volatile>, _: Access) -> Option<Export> {
        Some(Export::new(self.ticket()?, Atomics::Transport))
    }

    fn publish(&mut self, _: RegionId, _: &Buffer<Volatile>, _: Access) -> Option<Ticket> {
        self.ticket()
    }

    fn import(&mut self, _: Peer, _: &Ticket, _: usize, _: Access) -> Import {
        if self.native {
            Import::Native
        } else {
            Import::Frames
        }
    }

    fn start(&mut self, _: Peer, id: OpId, _: &Ticket, _: u64, work: Work) -> Result<(), Work> {
        if !self.native {
            return Err(work);
        }
        self.work.push((id, work));
        Ok(())
    }
}
