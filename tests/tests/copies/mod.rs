//! Checks the rows of the manual's table of copies, by the transports' counters.

use std::time::{Duration, Instant};

use btl::{Access, Buffer, Event, Node, Peer, Region, Tag};
use btl_tests::PATIENCE;

const PAGE: &str = include_str!("../../../docs/memory.md");
const TAG: Tag = Tag::new(1);
/// More than a ring, a socket or one turn takes.
const LEN: usize = 3 << 20;

struct Pair {
    starter: Node,
    other: Side,
    /// The starter's handle for the other.
    peer: Peer,
}

struct Side {
    node: Node,
    landing: Option<Buffer>,
    messages: usize,
}

impl Side {
    fn drive(&mut self) {
        let handler = |event: Event<'_>| match event {
            Event::Incoming(incoming) => incoming.land_in(self.landing.take().unwrap()),
            Event::Message(message) if message.data().len() == LEN => {
                assert!(message.data() == vec![1; LEN]);
                self.landing = Some(message.into_buffer());
                self.messages += 1;
            }
            _ => {}
        };
        self.node.wait(Duration::from_millis(1), handler).unwrap();
    }
}

fn memory(kind: &str, fill: u8) -> Buffer {
    let mut bytes = vec![fill; LEN];
    match kind {
        "owned" => bytes.into(),
        "private" => Buffer::register(bytes),
        // SAFETY: the vector is the owner, and nothing else uses its bytes.
        "foreign" => unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LEN, Access::ALL, bytes) },
        "allocated" => {
            let mut buffer = Buffer::allocate(LEN).unwrap();
            buffer.fill(fill);
            buffer
        }
        _ => panic!("the table has an unknown kind of memory: {kind}"),
    }
}

/// Whether `step` comes to answer `true`. If it is `expected` to, it is given all the time it needs.
fn happens(expected: bool, mut step: impl FnMut() -> bool) -> bool {
    let (start, limit) = (
        Instant::now(),
        if expected {
            PATIENCE
        } else {
            Duration::from_millis(40)
        },
    );
    std::iter::repeat_with(&mut step)
        .take_while(|_| start.elapsed() < limit)
        .any(|done| done)
}

impl Pair {
    fn new(open: &dyn Fn() -> Node) -> Self {
        let (mut starter, mut node) = (open(), open());
        node.add_procs(&[starter.address().clone()]).unwrap();
        let peer = starter.add_procs(&[node.address().clone()]).unwrap()[0];
        let landing = Some(memory("allocated", 0));
        let other = Side {
            node,
            landing,
            messages: 0,
        };
        let mut pair = Self {
            starter,
            other,
            peer,
        };
        let id = pair
            .starter
            .send_owned(peer, TAG, memory("owned", 1))
            .unwrap();
        pair.finish(id);
        pair
    }

    /// Drives both sides until an operation of the starter's has succeeded.
    fn finish(&mut self, id: btl::OpId) -> Buffer {
        loop {
            self.other.drive();
            match self.starter.wait_for(id, Duration::ZERO, |_| {}) {
                Err(btl::Error::TimedOut { .. }) => {}
                completion => return completion.unwrap().into_buffer().unwrap(),
            }
        }
    }

    /// The counters of both sides, added up.
    fn counters(&self) -> impl Fn(&str) -> u64 + use<> {
        let reports = [&self.starter, &self.other.node].map(Node::transports);
        let mut all = Vec::from_iter(reports.iter().flatten().flat_map(|it| it.counters.clone()));
        let served = reports
            .iter()
            .flatten()
            .map(|it| it.traffic.one_sided_served);
        all.push(("served".to_owned(), served.sum()));
        move |name| all.iter().filter(|it| it.0 == name).map(|it| it.1).sum()
    }

    /// The cell for the copies of a transfer, from the path that the counters show it to take.
    fn copies(&mut self, transport: &str, transfer: impl FnOnce(&mut Self)) -> &'static str {
        let before = self.counters();
        transfer(self);
        let after = self.counters();
        let grew = |name| after(name) - before(name);
        match transport {
            "tcp" if grew("served") > 0 => "3",
            "tcp" if grew("zero_copy_bytes") > LEN as u64 / 2 => "1",
            "tcp" | "loopback" => "2",
            _ if grew("served") > 0 => "2",
            "sm" if grew("single_copies") > 0
                && !self.is_one_sided()
                && grew("pieces_written") > 0 =>
            {
                "2 while its starter calls, else 1"
            }
            "sm" if grew("single_copies") > 0 => "1",
            "sm" if grew("mapped_copies") > 0 || self.is_one_sided() => "1, with no system call",
            "openib" if grew("staged_bytes") == 0 && grew("frames") < 10 => {
                match grew("registrations") {
                    0 => "0",
                    _ => "0, registered each time",
                }
            }
            _ => "2",
        }
    }

    fn is_one_sided(&self) -> bool {
        self.starter.traffic(self.peer).unwrap().one_sided > 0
    }

    /// Sends a message, and answers whether it arrived while each side computed.
    fn message(&mut self, source: &mut Option<Buffer>, expected: [bool; 2]) -> [bool; 2] {
        let Self {
            starter,
            other,
            peer,
        } = self;
        let (sent, mut seen) = (other.messages + 1, [false; 2]);
        let mut observe = |other: &mut Side, drive_starter: &mut dyn FnMut(), alone: usize| {
            seen[alone] = happens(expected[alone], || {
                if alone == 0 {
                    other.drive()
                } else {
                    drive_starter()
                }
                other.messages == sent
            });
        };
        if let Some(buffer) = source.take() {
            let id = starter.send_owned(*peer, TAG, buffer).unwrap();
            for alone in [1, 0] {
                observe(
                    other,
                    &mut || drop(starter.wait_for(id, Duration::ZERO, |_| {}).unwrap_err()),
                    alone,
                );
            }
            *source = Some(self.finish(id));
            return seen;
        }
        let data = vec![1; LEN];
        let scope = starter.scope(PATIENCE, |scope| {
            scope.send(*peer, TAG, &data)?;
            for alone in [1, 0] {
                observe(other, &mut || scope.progress().unwrap(), alone);
            }
            while other.messages < sent {
                other.drive();
                scope.progress()?;
            }
            Ok(())
        });
        scope.unwrap();
        seen
    }

    /// Puts, and answers whether the bytes arrived while only one side was driven.
    fn put(
        &mut self,
        region: &mut Region,
        source: &mut Buffer,
        drives_owner: bool,
        expected: bool,
    ) -> bool {
        region.write(0, &vec![0; LEN]).unwrap();
        let id = self
            .starter
            .put(self.peer, &region.key(), 0, source.share())
            .unwrap();
        let mut completed = false;
        let arrived = happens(expected, || {
            if drives_owner {
                self.other.drive();
            } else if !completed {
                completed = self.starter.wait_for(id, Duration::ZERO, |_| {}).is_ok();
            }
            region.load(LEN - 8).unwrap() != 0
        });
        if !completed {
            self.finish(id);
        }
        arrived
    }
}

fn yes_or_no(answer: bool) -> &'static str {
    if answer { "yes" } else { "no" }
}

fn observe_message(
    mut pair: Pair,
    transport: &str,
    kind: &str,
    cells: [&str; 3],
) -> [&'static str; 3] {
    let mut source = (kind != "borrowed").then(|| memory(kind, 1));
    let [starter, other] = pair.message(&mut source, [1, 2].map(|at| cells[at] == "yes"));
    let copies = pair.copies(transport, |pair| {
        pair.message(&mut source, [starter, other]);
    });
    [copies, yes_or_no(starter), yes_or_no(other)]
}

fn observe_put(mut pair: Pair, transport: &str, kind: &str, cells: [&str; 3]) -> [&'static str; 3] {
    let region = &mut match kind {
        "allocated" => pair.other.node.allocate_region(LEN, Access::ALL).unwrap(),
        _ => (pair
            .other
            .node
            .register_region(memory(kind, 0), Access::ALL))
        .unwrap(),
    };
    let source = &mut memory("allocated", 1);
    let first = pair.put(region, source, false, cells[2] == "yes");
    let later = pair.put(region, source, false, cells[2] != "no");
    let mut alone = false;
    let copies = pair.copies(transport, |pair| {
        alone = pair.put(region, source, true, cells[1] == "yes")
    });
    let landing = pair.other.landing.take().unwrap();
    let id = pair
        .starter
        .get(pair.peer, &region.key(), 0, landing)
        .unwrap();
    pair.finish(id);
    let other = if later && !first {
        "after the first"
    } else {
        yes_or_no(first)
    };
    [copies, yes_or_no(alone), other]
}

/// `open` gives a node that has only this transport.
pub(crate) fn check_table(transport: &str, open: &dyn Fn() -> Node) {
    let rows = PAGE.lines().filter_map(|line| {
        let cells = Vec::from_iter(line.strip_prefix("| ")?.split('|').map(str::trim));
        (cells[0] == transport).then_some(cells)
    });
    let mut checked = 0;
    for row in rows {
        for kind in row[2].split(", ") {
            let (pair, cells) = (Pair::new(open), [row[3], row[4], row[5]]);
            let observed = match row[1] {
                "message" => observe_message(pair, transport, kind, cells),
                _ => observe_put(pair, transport, kind, cells),
            };
            assert_eq!(observed, cells, "{transport}, {}, {kind}", row[1]);
            checked += 1;
        }
    }
    assert_eq!(
        checked,
        5 + 3,
        "the table does not have each kind of memory once"
    );
}
