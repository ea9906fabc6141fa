//! Streams of puts and gets against a region that rank 1 has the layer allocate.
//!
//! Their completions are the acknowledgement. If the contents matter, each operation of a window
//! has a slot of its own, and between windows rank 1 reads or refills the slots.

use std::time::Duration;

use btl::{Access, Peer, Region, RegionKey};

use super::endpoint::{Endpoint, Side};
use super::inbox::FIRST_GET;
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
    fn new(size: usize, contents: Contents) -> Self {
        match contents {
            Contents::Ignored => Self {
                window: WINDOW,
                stride: 0,
            },
            _ => Self {
                window: Spares::affordable(size, WINDOW),
                stride: size,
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
    let layout = Layout::new(endpoint.inbox.size, endpoint.inbox.contents);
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
            let (payload, context) = endpoint.next_payload(peer)?;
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
            let context = FIRST_GET + endpoint.outbox.next_number(peer);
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

/// The owner's side of the region.
pub(super) struct Slots {
    region: Region,
    layout: Layout,
    contents: Contents,
    slot: Vec<u8>,
    /// How many slots have been read or filled.
    number: u64,
}

impl Slots {
    pub(super) fn new(
        size: usize,
        contents: Contents,
        allocate_region: impl FnOnce(usize) -> btl::Result<Region>,
    ) -> Result<Self> {
        let (layout, slot) = (Layout::new(size, contents), allocate(size)?);
        let mut region = allocate_region(size + (layout.window - 1) * layout.stride)?;
        region.write(0, &slot)?;
        Ok(Self {
            region,
            layout,
            contents,
            slot,
            number: 0,
        })
    }

    pub(super) fn key(&self) -> Vec<u8> {
        self.region.key().to_bytes().to_vec()
    }

    /// Between two windows: fills the slots for gets, or reads what the other rank has put.
    pub(super) fn turn_over(&mut self, fills: bool, (own, other): (usize, usize)) -> Result<()> {
        for offset in self.layout.offsets() {
            if fills {
                self.contents.produce(&mut self.slot, own, self.number);
                self.region.write(offset, &self.slot)?;
            } else {
                self.region.read(offset, &mut self.slot)?;
                self.contents.consume(&self.slot, other, self.number)?;
            }
            self.number += 1;
        }
        Ok(())
    }
}

pub(super) fn follow(side: Side<'_>, peer: Peer, op: Op) -> Result<()> {
    let allocate_region = |len| side.node.allocate_region(len, Access::ALL);
    let mut slots = Slots::new(side.inbox.size, side.inbox.contents, allocate_region)?;
    side.follow(
        peer,
        &slots.key(),
        |inbox, answered| inbox.signals > answered,
        |endpoint| {
            slots.turn_over(op == Op::Get, (endpoint.outbox.rank, peer.index()))?;
            endpoint.signal(peer)
        },
    )
}
