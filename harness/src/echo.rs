//! A checked round trip between two nodes that one thread drives.

use std::time::{Duration, Instant};

use btl::{Event, Node, Peer, Tag};

use crate::failure::{Failure, Result};
use crate::pattern::Pattern;

const PING: Tag = Tag::new(1);
const PATIENCE: Duration = Duration::from_secs(60);

/// A node that sends back whatever it gets.
pub(crate) struct Echo {
    pub(crate) node: Node,
    pings: u64,
}

impl Echo {
    pub(crate) fn new(node: Node) -> Self {
        Self { node, pings: 0 }
    }

    /// Has `caller`, which knows this node as `peer`, send `length` bytes and check what returns.
    pub(crate) fn ping(&mut self, caller: &mut Node, peer: Peer, length: usize) -> Result<()> {
        self.node
            .add_procs(std::slice::from_ref(caller.address()))?;
        self.pings += 1;
        let number = self.pings;
        let (pattern, mut sent) = (Pattern::new(0, number), vec![0; length]);
        pattern.fill(&mut sent);
        caller.send(peer, PING, &sent)?;
        let back = self.serve_until(caller, |event| match event {
            Event::Message(message) => Some(Ok(message.into_vec())),
            Event::Lost { error, .. }
            | Event::Dropped { error, .. }
            | Event::Refused { error, .. } => Some(Err(error)),
            _ => None,
        })?;
        if back.len() != length {
            return Err(Failure::Unexpected(format!(
                "{} bytes for {length}",
                back.len()
            )));
        }
        let corrupt = |mismatch| Failure::Corrupt {
            sender: 1,
            number,
            length,
            mismatch,
        };
        pattern.check(&back).map_err(corrupt)
    }

    /// Has `caller` delete all its peers.
    pub(crate) fn delete_peers(&mut self, caller: &mut Node) -> Result<()> {
        let peers: Vec<_> = caller.peers().collect();
        caller.begin_del_procs(&peers)?;
        let mut left = peers.len();
        if left == 0 {
            return Ok(());
        }
        self.serve_until(caller, |event| {
            let Event::Deleted { result, .. } = event else {
                return None;
            };
            left -= 1;
            (left == 0 || result.is_err()).then_some(result)
        })
    }

    /// Drives both nodes until `outcome` returns a value for one of the caller's events.
    fn serve_until<T>(
        &mut self,
        caller: &mut Node,
        mut outcome: impl FnMut(Event<'_>) -> Option<btl::Result<T>>,
    ) -> Result<T> {
        let (start, mut found) = (Instant::now(), None);
        while start.elapsed() < PATIENCE {
            self.node.progress(|event| {
                if let Event::Message(message) = event
                    && let Err(error) = message.reply(PING, message.data())
                {
                    found = Some(Err(error));
                }
            })?;
            caller.wait(Duration::from_micros(200), |event| {
                found = found.take().or(outcome(event))
            })?;
            if let Some(found) = found {
                return Ok(found?);
            }
        }
        Err(Failure::Silence(PATIENCE))
    }
}
