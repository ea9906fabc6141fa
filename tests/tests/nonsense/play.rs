//! Two nodes that do as a string of bytes says, while something tampers with what lies between.
//!
//! The fuzz targets and the seeded tests share it. Whatever the tampering, nothing may panic and
//! each accepted operation must complete exactly once.

use std::collections::HashSet;
use std::time::Duration;

use btl::help::Help;
use btl::transport::Clock;
use btl::{Access, Buffer, Builder, Event, Node, OpId, Peer, Region, RegionKey, Tag};

/// The bytes that decide everything. Once they run out, all further ones are 0.
pub(crate) struct Choices<'a>(pub(crate) &'a [u8]);

impl Choices<'_> {
    pub(crate) fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub(crate) fn below(&mut self, limit: usize) -> usize {
        let high = if limit > 256 { self.byte() } else { 0 };
        usize::from(u16::from_le_bytes([self.byte(), high])) % limit.max(1)
    }

    /// Small numbers, powers of two and the largest are all likely.
    pub(crate) fn word(&mut self) -> u64 {
        let (value, how) = (u64::from(self.byte()), self.byte());
        match how >> 6 {
            0 | 1 => value,
            2 => value << (how & 63),
            _ => !value >> (how & 63),
        }
    }

    fn len(&mut self) -> usize {
        usize::from(self.byte()) << self.below(10)
    }
}

struct Side {
    node: Node,
    peer: Peer,
    region: Option<Region>,
    key: RegionKey,
    in_flight: HashSet<OpId>,
    /// What becomes of announced messages.
    landing: u8,
    losses: Vec<String>,
    deleted: bool,
}

/// Plays `input` and returns the error of each `Lost` event.
pub(crate) fn play(
    input: &[u8],
    builder: impl Fn() -> Builder,
    mut tamper: impl FnMut(&mut Choices<'_>),
) -> Vec<String> {
    let (clock, choices) = (Clock::manual(), &mut Choices(input));
    let nodes = [1, 2].map(|seed| {
        let builder = builder()
            .simulated(clock.clone(), seed)
            .help(Help::callback(|_| {}));
        let builder = builder
            .param("btl.allocation_limit", "1m")
            .param("btl.max_attachments", 2)
            .param("btl.pool_size", "256k");
        builder.param("btl.max_operations", 8).open().unwrap()
    });
    let mut addresses = vec![nodes[0].address().clone(), nodes[1].address().clone()];
    let mut sides = nodes.map(|mut node| {
        let peer = node.add_procs(&[addresses.pop().unwrap()]).unwrap()[0];
        node.connect(peer).unwrap();
        let region = node.register_region(vec![0; 70_000], Access::ALL).unwrap();
        Side {
            node,
            peer,
            key: region.key(),
            region: Some(region),
            in_flight: HashSet::new(),
            landing: 0,
            losses: Vec::new(),
            deleted: false,
        }
    });
    let exchange = |sides: &mut [Side; 2], times, each| {
        for _ in 0..times {
            clock.advance(each);
            sides.iter_mut().for_each(Side::progress);
        }
    };

    let moment = Duration::from_millis(10);
    exchange(&mut sides, choices.below(16), moment);
    while !choices.0.is_empty() {
        let choice = choices.byte();
        let who = usize::from(choice & 1);
        match choice >> 1 & 15 {
            0 | 1 => tamper(choices),
            2..=4 => exchange(&mut sides, 2, moment),
            5 => sides[who].progress(),
            _ => {
                let key = sides[1 - who].key;
                sides[who].act(&key, choices);
            }
        }
    }
    exchange(&mut sides, 8, moment);

    for side in sides.iter_mut().filter(|side| !side.deleted) {
        side.node.begin_del_procs(&[side.peer]).unwrap();
    }
    exchange(&mut sides, 8, Duration::from_secs(3));
    let ends = sides.into_iter().flat_map(|side| {
        assert!(side.deleted, "a deletion outlasted btl.close_timeout");
        assert_eq!(side.in_flight, HashSet::new(), "these never completed");
        side.losses
    });
    ends.collect()
}

impl Side {
    fn act(&mut self, key: &RegionKey, choices: &mut Choices<'_>) {
        let (node, peer, tag) = (&mut self.node, self.peer, Tag::new(1));
        let (action, len) = (choices.below(64), choices.len());
        let (data, offset) = (vec![7; len], len as u64 & 0x1f8);
        let id = match action {
            0..7 => node.send(peer, tag, &data).ok().and(None),
            7..10 => {
                // Short enough to be gathered into batches.
                node.batch(|node| {
                    (0..24).for_each(|_| drop(node.send(peer, tag, &data[..len % 20])));
                });
                None
            }
            10..16 => node.send_owned(peer, tag, data).ok(),
            16..20 => {
                let (header, payload) = (&data[..len % 600], Buffer::allocate(len).unwrap());
                node.send_with_header(peer, tag, header, payload).ok()
            }
            20..24 => node.send_vectored(peer, tag, vec![data.into(); 2]).ok(),
            24..32 => node.put(peer, key, offset, data).ok(),
            32..40 => node.get(peer, key, offset, data).ok(),
            40..44 => node.fetch_add(peer, key, offset, 1).ok(),
            44..48 => node.compare_swap(peer, key, offset, 0, 1).ok(),
            48..51 => node.flush(peer).ok(),
            51..55 => node.throttle(peer, action == 51).ok().and(None),
            55..58 => {
                let mut bytes = vec![0; len + 16];
                let (start, len) = (bytes.as_mut_ptr(), bytes.len());
                let region = match action {
                    55 => node.allocate_region(len, Access::ALL).unwrap(),
                    _ => {
                        // SAFETY: the vector is the owner, and nothing else uses its bytes.
                        let foreign =
                            unsafe { Buffer::from_raw_parts(start, len, Access::ALL, bytes) };
                        node.register_region(foreign, Access::ALL).unwrap()
                    }
                };
                let narrowed = region.key().narrow(8..len as u64, Access::ALL).unwrap();
                self.key = if action == 57 { narrowed } else { region.key() };
                self.region = Some(region);
                None
            }
            58..60 => self.region.take().map(|it| node.revoke(it).unwrap()),
            60..63 => {
                self.landing = choices.byte() % 4;
                None
            }
            _ => node.begin_del_procs(&[peer]).ok().and(None),
        };
        self.in_flight.extend(id);
    }

    fn progress(&mut self) {
        let handler = |event: Event<'_>| match event {
            Event::Completed(done) => assert!(self.in_flight.remove(&done.id), "{done:?} again"),
            Event::Incoming(incoming) => match self.landing {
                0 => {}
                1 => incoming.land_in(Vec::with_capacity(1 << 18)),
                2 => incoming.land_in(Vec::new()),
                _ => incoming.decline(),
            },
            // Reading it shows a sanitizer a slice that reaches outside its memory.
            Event::Message(message) => drop(std::hint::black_box(message.data().to_vec())),
            Event::Lost { error, .. } => self.losses.push(error.to_string()),
            Event::Deleted { .. } => self.deleted = true,
            _ => {}
        };
        self.node.progress(handler).unwrap();
    }
}
