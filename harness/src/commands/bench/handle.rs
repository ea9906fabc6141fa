//! Either side of a benchmark, on a `SharedNode` or an `AsyncNode`.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use btl::shared::{AsyncNode, Delivery, SharedNode};
use btl::{Access, Node, Peer, Tag};
use tokio::runtime::Runtime;

use super::WINDOW;
use super::inbox::{DATA, DONE, PLAN, READY, SIGNAL};
use super::plan::Plan;
use super::session::{Answer, Payloads, Session};
use super::timing::{self, Latency, RoundTrips};
use crate::cli::Api;
use crate::failure::{Failure, Result};
use crate::report::Progress;

/// The calls of both handles as futures. Those of a shared node block, and are never pending.
#[derive(Clone)]
pub(super) enum Handle {
    Shared(SharedNode),
    Async(AsyncNode),
}

/// Runs a handle's futures.
pub(super) struct Executor(pub(super) Option<Runtime>);

impl Executor {
    pub(super) fn run<T>(&self, future: impl Future<Output = T>) -> T {
        match &self.0 {
            Some(runtime) => runtime.block_on(future),
            None => match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(value) => value,
                Poll::Pending => unreachable!("a shared node's calls block"),
            },
        }
    }
}

impl Handle {
    /// An async node gets a runtime with one thread.
    pub(super) fn new(node: Node, api: Api) -> Result<(Self, Executor)> {
        if api == Api::Shared {
            return Ok((Self::Shared(SharedNode::new(node)?), Executor(None)));
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build();
        let runtime = runtime.map_err(Failure::io("start a tokio runtime"))?;
        let node = runtime.block_on(async { AsyncNode::new(node) })?;
        Ok((Self::Async(node), Executor(Some(runtime))))
    }

    #[inline]
    async fn say(&self, peer: Peer, answer: Answer<'_>) -> Result<()> {
        match (self, answer) {
            (_, Answer::Nothing) => {}
            (Self::Shared(node), Answer::Copied(tag, data)) => node.send(peer, tag, data)?,
            (Self::Async(node), Answer::Copied(tag, data)) => node.send(peer, tag, data).await?,
            (Self::Shared(node), Answer::Owned(data)) => drop(node.send_owned(peer, DATA, data)?),
            (Self::Async(node), Answer::Owned(data)) => {
                drop(node.send_owned(peer, DATA, data).await?)
            }
        }
        Ok(())
    }

    /// The peer's next message, or `None` once it has left.
    #[inline]
    async fn hear(&self, peer: Peer) -> Result<Option<(Tag, Vec<u8>)>> {
        let delivery = match self {
            Self::Shared(node) => node.recv_from(peer)?,
            Self::Async(node) => node.recv_from(peer).await?,
        };
        match delivery {
            Delivery::Message { tag, data, .. } => Ok(Some((tag, data))),
            Delivery::Left(_) | Delivery::Undelivered { .. } => Ok(None),
            Delivery::Lost { error, .. }
            | Delivery::Dropped { error, .. }
            | Delivery::Refused { error, .. } => Err(error.into()),
            other => Err(Failure::Unexpected(format!("{other:?}"))),
        }
    }

    #[inline]
    async fn expect(&self, peer: Peer, wanted: Tag) -> Result<Vec<u8>> {
        match self.hear(peer).await? {
            Some((tag, data)) if tag == wanted => Ok(data),
            Some((tag, _)) => Err(Failure::Unexpected(format!("a message with {tag}"))),
            None => Err(Failure::Left { rank: peer.index() }),
        }
    }

    /// Answers a peer's benchmarks until it leaves. One that fails is cut off.
    pub(super) async fn serve(&self, peer: Peer) -> Result<()> {
        let served = self.answer(peer).await;
        // It is stale if the peer has gone.
        let _ = match self {
            _ if served.is_ok() => Ok(()),
            Self::Shared(node) => node.abort(peer),
            Self::Async(node) => node.abort(peer),
        };
        served
    }

    async fn answer(&self, peer: Peer) -> Result<()> {
        let mut session = Session::default();
        while let Some((tag, data)) = self.hear(peer).await? {
            self.say(peer, session.hear(tag, &data)?).await?;
            if tag == PLAN {
                let note = session.prepare(|len| match self {
                    Self::Shared(node) => node.allocate_region(len, Access::ALL),
                    Self::Async(node) => node.allocate_region(len, Access::ALL),
                })?;
                self.say(peer, Answer::Copied(READY, &note)).await?;
            }
        }
        Ok(())
    }

    pub(super) async fn close(&self) -> Result<()> {
        match self {
            Self::Shared(node) => Ok(node.close()?),
            Self::Async(node) => Ok(node.close().await?),
        }
    }
}

/// One size of a benchmark, as its leader runs it.
pub(super) struct Round<'a> {
    handle: &'a Handle,
    executor: &'a Executor,
    peer: Peer,
    payloads: Payloads,
}

impl<'a> Round<'a> {
    pub(super) fn begin(
        (handle, executor): (&'a Handle, &'a Executor),
        peer: Peer,
        plan: Plan,
    ) -> Result<Self> {
        let round = Self {
            handle,
            executor,
            peer,
            payloads: Payloads::new(plan),
        };
        round.ask(PLAN, &plan.to_bytes()).map(|()| round)
    }

    pub(super) fn end(self) -> Result<()> {
        self.ask(DONE, &[])
    }

    fn ask(&self, tag: Tag, note: &[u8]) -> Result<()> {
        self.executor.run(async {
            self.handle
                .say(self.peer, Answer::Copied(tag, note))
                .await?;
            self.handle.expect(self.peer, READY).await.map(drop)
        })
    }

    pub(super) fn latency(&mut self, mut trips: RoundTrips<'_>) -> Result<Latency> {
        let (handle, peer, payloads) = (self.handle, self.peer, &mut self.payloads);
        self.executor.run(async {
            loop {
                handle.say(peer, payloads.next()?).await?;
                trips.note_send();
                let result = trips.result();
                payloads.take(&handle.expect(peer, DATA).await?)?;
                if let Some(latency) = result {
                    return Ok(latency);
                }
            }
        })
    }

    /// The mean seconds of a window of a stream.
    pub(super) fn window(&mut self, wanted: Duration, progress: &Progress) -> Result<f64> {
        let (handle, peer, payloads) = (self.handle, self.peer, &mut self.payloads);
        timing::mean_of(wanted, progress, |windows| {
            self.executor.run(async {
                let start = Instant::now();
                for _ in 0..windows {
                    for _ in 0..WINDOW {
                        handle.say(peer, payloads.next()?).await?;
                    }
                    handle.expect(peer, SIGNAL).await?;
                }
                Ok(start.elapsed())
            })
        })
    }
}
