//! What is done to the job, and what must follow.

use std::time::Duration;

use crate::control::{Order, Slot};
use crate::job::{Job, SIZE, others};
use crate::member::Member;
use crate::{Result, Transport};

/// The workers below this are never restarted, so that what they leak adds up.
pub(crate) const VETERANS: Slot = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    /// Everyone must report the loss, and then takes on the replacement.
    Kill,
    /// The same, once the queues to the victim have filled.
    KillPaused,
    /// Everyone must get all that the worker sent.
    Close,
    /// The same for one pair, which then starts anew.
    Delete,
    /// The others must go on, and nobody may be given up.
    Pause,
    /// The same for longer than `btl.peer_timeout`.
    LongPause,
    /// Both sides must report the loss while the link is down, and meet again after.
    Cut,
    /// The link is back before the timeout. Connections may end, but on both sides or on neither.
    ShortCut,
}

impl Fault {
    /// Each fault as often as it should come up; those that wait for a timeout are rare.
    pub(crate) fn deck(transport: Transport) -> Vec<Self> {
        let mut deck = [
            Self::Kill,
            Self::KillPaused,
            Self::Close,
            Self::Delete,
            Self::Pause,
        ]
        .repeat(4);
        deck.push(Self::LongPause);
        if transport == Transport::Tcp {
            deck.extend([Self::Cut, Self::ShortCut]);
        }
        deck
    }

    pub(crate) fn inflict(self, job: &mut Job) -> Result<()> {
        let (anyone, mortal) = (job.rng.usize(..SIZE), job.rng.usize(VETERANS..SIZE));
        let moment = Duration::from_millis(job.rng.u64(..300));
        match self {
            Self::Kill => kill(job, mortal)?,
            Self::KillPaused => {
                job.members[&mortal].pause()?;
                job.let_run(moment)?;
                kill(job, mortal)?;
            }
            Self::Close => {
                job.stop(mortal, |member| member.order(&Order::Close))?;
                await_isolation(job, mortal)?;
                job.start(mortal)?;
            }
            Self::Delete => {
                let other = (anyone + job.rng.usize(1..SIZE)) % SIZE;
                job.part(anyone, other)?;
            }
            Self::Pause => pause(job, anyone, moment)?,
            Self::LongPause => pause(job, anyone, job.transport.peer_timeout() * 3 / 2)?,
            Self::Cut | Self::ShortCut => {
                let silently = job.rng.bool();
                job.may_be_lost.insert(anyone);
                job.network
                    .as_ref()
                    .ok_or("no network")?
                    .cut(anyone, silently)?;
                job.check(others(anyone))?;
                match self {
                    Self::Cut => await_isolation(job, anyone)?,
                    _ => job.let_run(moment)?,
                }
                job.network.as_ref().ok_or("no network")?.restore(anyone)?;
                job.check(0..SIZE)?;
            }
        }
        job.mend()
    }
}

fn kill(job: &mut Job, victim: Slot) -> Result<()> {
    job.may_be_lost.insert(victim);
    job.stop(victim, Member::kill)?;
    await_isolation(job, victim)?;
    job.start(victim)
}

fn pause(job: &mut Job, victim: Slot, time: Duration) -> Result<()> {
    job.members[&victim].pause()?;
    job.let_run(time)?;
    job.check(others(victim))?;
    job.members[&victim].resume()
}

fn await_isolation(job: &mut Job, victim: Slot) -> Result<()> {
    job.until("everyone to see that a worker is gone", |job| {
        others(victim).all(|other| job.are_apart(victim, other))
    })
}
