//! Streams of puts and gets against a region that rank 1 has the layer allocate.
//!
//! Their completions are the acknowledgement. If the contents matter, each operation of a window
//! has a slot of its own, and between windows rank 1 reads or refills the slots.

use std::time::Duration;

use btl::{Access, Peer, RegionKey};

use super::endpoint::{Endpoint, Side};
use super::inbox::{FIRST_GET, Inbox};
use super::payload::{Contents, Spares, allocate};
use super::{WINDOW, timing};
use crate::cli::Op;
use crate::failure::Result;
use crate::report::Progress;

#[derive(Clone, Copy)]
struct Layout {
    window: usize,
    /// From one operation's offset to the next one's.
    stride: usize,
}

impl Layout {
    fn of(inbox: &Inbox) -> Self {
        match inbox.contents {
            Contents::Ignored => Self {
                window: WINDOW,
                stride: 0,
            },
            _ => Self {
                window: Spares::affordable(inbox.size, WINDOW),
                stride: inbox.size,
            },
        }
    }

    fn offsets(self) -> impl Iterator<Item = usize> {
        (0..self.window).map(move |slot| slot * self.stride)
    }
}

/// Returns the mean seconds per operation.
pub(super) fn lead(
    endpoint: &mut Endpoint<'_>,
    peer: Peer,
    op: Op,
    batch: bool,
    wanted: Duration,
    progress: &Progress,
) -> Result<f64> {
    let key = RegionKey::from_bytes(&endpoint.inbox.note).map_err(btl::Error::from)?;
    let layout = Layout::of(endpoint.inbox);
    let window = match op {
        Op::Get => timing::mean(wanted, progress, || {
            gets(endpoint, peer, &key, layout, batch)
        })?,
        _ => timing::mean(wanted, progress, || {
            puts(endpoint, peer, &key, layout, batch)
        })?,
    };
    Ok(window / layout.window as f64)
}

fn puts(
    endpoint: &mut Endpoint<'_>,
    peer: Peer,
    key: &RegionKey,
    layout: Layout,
    batch: bool,
) -> Result<()> {
    endpoint.window(batch, |endpoint| {
        for offset in layout.offsets() {
            let (payload, context) = endpoint.next_payload()?;
            endpoint.start(payload, |node, payload| {
                node.with_context(context)
                    .put(peer, key, offset as u64, payload)
            })?;
        }
        Ok(())
    })?;
    // Asking before the completions also checks that a message does not overtake a put.
    ask_owner(endpoint, peer)?;
    endpoint.until(|inbox| inbox.in_flight == 0)
}

fn gets(
    endpoint: &mut Endpoint<'_>,
    peer: Peer,
    key: &RegionKey,
    layout: Layout,
    batch: bool,
) -> Result<()> {
    ask_owner(endpoint, peer)?;
    endpoint.window(batch, |endpoint| {
        for offset in layout.offsets() {
            let buffer = endpoint.spare()?;
            let context = FIRST_GET + endpoint.outbox.sent;
            endpoint.outbox.sent += 1;
            endpoint.start(buffer, |node, buffer| {
                node.with_context(context)
                    .get(peer, key, offset as u64, buffer)
            })?;
        }
        Ok(())
    })?;
    endpoint.until(|inbox| inbox.in_flight == 0)
}

fn ask_owner(endpoint: &mut Endpoint<'_>, peer: Peer) -> Result<()> {
    if endpoint.inbox.contents == Contents::Ignored {
        return Ok(());
    }
    let before = endpoint.inbox.signals;
    endpoint.signal(peer)?;
    endpoint.until(|inbox| inbox.signals > before)
}

pub(super) fn follow(side: Side<'_>, peer: Peer, op: Op) -> Result<()> {
    let (size, contents) = (side.inbox.size, side.inbox.contents);
    let layout = Layout::of(&side.inbox);
    let length = size + (layout.window - 1) * layout.stride;
    let mut region = side.node.allocate_region(length, Access::ALL)?;
    let mut slot = allocate(size)?;
    region.write(0, &slot)?;
    let mut number = 0;
    side.follow(
        peer,
        &region.key().to_bytes(),
        |inbox, answered| inbox.signals > answered,
        |endpoint| {
            for offset in layout.offsets() {
                if op == Op::Get {
                    contents.produce(&mut slot, endpoint.outbox.rank, number);
                    region.write(offset, &slot)?;
                } else {
                    region.read(offset, &mut slot)?;
                    contents.consume(&slot, peer.index(), number)?;
                }
                number += 1;
            }
            endpoint.signal(peer)
        },
    )
}
