//! One node of the job, and the checks on what it reports.

use std::collections::{BTreeMap, HashMap};

use btl::help::Help;
use btl::{Access, Builder, Completion, Error, Event, Node, OpId, Peer, Region, Tag};
use btl_openib::verbs::sim::Sim;
use fastrand::Rng;

use super::model::{Card, Model, pattern};

/// A region is a counter, then this many bytes that never change, then as many for each writer.
const AREA: usize = 40_000;
const CONSTANT: usize = 8;

fn area_of(writer: usize) -> usize {
    CONSTANT + AREA * (1 + writer)
}

#[derive(Debug)]
enum Operation {
    Send,
    Put,
    Get { offset: usize, len: usize },
    Add,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
enum Standing {
    Open,
    Blocked,
    Ended,
    Deleting,
}

struct Contact {
    peer: Peer,
    stream: u16,
    standing: Standing,
}

/// All but the node, so that its handler can borrow them.
struct Books {
    rank: usize,
    contacts: BTreeMap<usize, Contact>,
    operations: HashMap<OpId, (usize, Operation)>,
}

pub struct Member {
    pub sim: Sim,
    /// `None` once it has died.
    life: Option<(Node, Region)>,
    help: Help,
    warnings: u64,
    books: Books,
}

fn length(rng: &mut Rng, most: usize) -> usize {
    let bound = [16, 300, 5000, most][rng.usize(..4)];
    rng.usize(..=bound)
}

impl Member {
    pub fn new(rank: usize, members: usize, sim: Sim, builder: Builder) -> Self {
        let help = Help::callback(move |message| trace!("{rank}: {message}"));
        let mut node = builder.help(help.clone()).open().unwrap();
        let mut memory = vec![0; area_of(members)];
        memory[CONSTANT..][..AREA].copy_from_slice(&pattern(AREA, rank as u8));
        let region = node.register_region(memory, Access::ALL).unwrap();
        let books = Books {
            rank,
            contacts: BTreeMap::new(),
            operations: HashMap::new(),
        };
        Self {
            sim,
            life: Some((node, region)),
            help,
            warnings: 0,
            books,
        }
    }

    pub fn card(&self) -> Card {
        let (node, region) = self.life.as_ref().unwrap();
        Card {
            address: node.address().clone(),
            key: region.key(),
        }
    }

    pub fn die(&mut self) {
        self.sim.kill();
        self.life = None;
        self.books.contacts.clear();
        self.books.operations.clear();
    }

    pub fn progress(&mut self, model: &mut Model) {
        if let Some((node, _)) = &mut self.life {
            node.progress(|event| self.books.handle(event, model))
                .unwrap();
        }
    }

    pub fn arm(&mut self) {
        let _ = self.life.as_mut().map(|(node, _)| node.arm());
    }

    pub fn add(&mut self, others: &[usize], model: &mut Model) {
        let (Some((node, _)), Books { rank, contacts, .. }) = (&mut self.life, &mut self.books)
        else {
            return;
        };
        let is_new = |other: &usize| {
            other != rank
                && contacts
                    .get(other)
                    .is_none_or(|contact| contact.standing == Standing::Ended)
        };
        let mut others: Vec<_> = others.iter().copied().filter(is_new).collect();
        others.dedup();
        let addresses: Vec<_> = others
            .iter()
            .map(|&other| model.cards[other].address.clone())
            .collect();
        let held = node.peers().count();
        match node.add_procs(&addresses) {
            Ok(peers) => {
                for (other, peer) in others.into_iter().zip(peers) {
                    let standing = match node.route(peer).unwrap().transport {
                        Some(_) => Standing::Open,
                        None => Standing::Ended,
                    };
                    trace!("{rank} adds {other} as {peer}");
                    assert!(standing == Standing::Open || model.is_afflicted(*rank, other));
                    contacts.insert(
                        other,
                        Contact {
                            peer,
                            stream: model.open_stream(*rank, other),
                            standing,
                        },
                    );
                }
            }
            Err(error) => {
                let no_room = error.to_string().contains("smallest windows");
                assert!(no_room || model.is_afflicted(*rank, *rank), "{error}");
                assert_eq!(node.peers().count(), held);
                model.totals.adds_refused += 1;
            }
        }
        let warnings = self.help.count(btl_openib::CATALOGS[2], "CQ resized lower");
        model.totals.resized_lower += warnings - std::mem::replace(&mut self.warnings, warnings);
    }

    /// Adds them one at a time. Those it cannot add will wait for it in vain.
    pub fn add_each(&mut self, others: &[usize], model: &mut Model) {
        for &other in others {
            if other == self.books.rank || model.will_never_add(self.books.rank, other) {
                continue;
            }
            if !model.has_tried_enough(self.books.rank, other) {
                self.add(&[other], model);
            }
            if self
                .books
                .contacts
                .get(&other)
                .is_none_or(|contact| contact.standing == Standing::Ended)
            {
                model.ignore(self.books.rank, other);
            }
        }
    }

    pub fn delete(&mut self, other: usize, model: &mut Model) {
        if let (Some((node, _)), Some(contact)) =
            (&mut self.life, self.books.contacts.get_mut(&other))
        {
            trace!("{} deletes {other}", self.books.rank);
            node.begin_del_procs(&[contact.peer]).unwrap();
            contact.standing = Standing::Deleting;
            model.part(self.books.rank, other);
            model.stop_listening(self.books.rank, other);
        }
    }

    /// Starts something on an open contact, and notes a refusal.
    fn start<T>(
        &mut self,
        other: usize,
        model: &Model,
        call: impl FnOnce(&mut Node, &Contact) -> btl::Result<T>,
    ) -> Option<(u16, T)> {
        let (node, _) = self.life.as_mut()?;
        let contact = self
            .books
            .contacts
            .get_mut(&other)
            .filter(|contact| contact.standing == Standing::Open)?;
        match call(node, contact) {
            Ok(started) => return Some((contact.stream, started)),
            Err(Error::WouldBlock { .. }) => contact.standing = Standing::Blocked,
            Err(error) => model.account_for(self.books.rank, other, &error),
        }
        None
    }

    pub fn send(&mut self, other: usize, rng: &mut Rng, model: &mut Model) {
        let len = length(rng, 100_000);
        self.send_bytes(other, len, rng, model);
    }

    pub fn send_small(&mut self, other: usize, rng: &mut Rng, model: &mut Model) {
        self.send_bytes(other, rng.usize(..64), rng, model);
    }

    fn send_bytes(&mut self, other: usize, len: usize, rng: &mut Rng, model: &mut Model) {
        let (seed, owned) = (rng.u8(..), rng.u8(..4) == 0);
        let started = self.start(other, model, |node, contact| match owned {
            true => Ok(Some(node.send_owned(
                contact.peer,
                Tag::new(contact.stream),
                pattern(len, seed),
            )?)),
            false => node
                .send(contact.peer, Tag::new(contact.stream), &pattern(len, seed))
                .map(|()| None),
        });
        if let Some((stream, id)) = started {
            trace!("{} sends {other} {len} bytes", self.books.rank);
            model.sent(stream, len, seed);
            self.books
                .operations
                .extend(id.map(|id| (id, (other, Operation::Send))));
        }
    }

    pub fn one_sided(&mut self, other: usize, rng: &mut Rng, model: &mut Model) {
        let (len, seed, rank) = (length(rng, AREA), rng.u8(..), self.books.rank);
        let offset = rng.usize(..=AREA - len);
        let is_put = |(to, operation): &(usize, Operation)| {
            *to == other && matches!(operation, Operation::Put)
        };
        let operation = match rng.u8(..3) {
            0 if !self.books.operations.values().any(is_put) => Operation::Put,
            1 => Operation::Get { offset, len },
            _ => Operation::Add,
        };
        let key = &model.cards[other].key;
        let started = self.start(
            other,
            model,
            |node, &Contact { peer, .. }| match operation {
                Operation::Put => {
                    Ok(node.put(peer, key, area_of(rank) as u64, pattern(len, seed))?)
                }
                Operation::Get { .. } => {
                    Ok(node.get(peer, key, (CONSTANT + offset) as u64, vec![0; len])?)
                }
                _ => node.fetch_add(peer, key, 0, 1),
            },
        );
        if let Some((_, id)) = started {
            trace!("{rank} starts {operation:?} on {other} as {id:?}");
            match operation {
                Operation::Put => model
                    .writes
                    .insert((rank, other), (len, seed))
                    .map_or((), drop),
                Operation::Add => model.additions[other].1 += 1,
                _ => {}
            }
            assert!(
                self.books
                    .operations
                    .insert(id, (other, operation))
                    .is_none()
            );
        }
    }

    pub fn deleting(&self) -> Option<String> {
        let (other, _) = self
            .books
            .contacts
            .iter()
            .find(|(_, contact)| contact.standing == Standing::Deleting)?;
        Some(format!("{} is deleting {other}", self.books.rank))
    }

    /// What it still waits for from peers that owe an answer.
    pub fn unfinished(&self, model: &Model) -> Option<String> {
        let Books {
            rank,
            contacts,
            operations,
            ..
        } = &self.books;
        let blocked = contacts
            .iter()
            .filter(|(_, contact)| contact.standing == Standing::Blocked);
        let mut awaited = operations
            .values()
            .map(|(other, _)| other)
            .chain(blocked.map(|(other, _)| other));
        let other = awaited.find(|&&other| !model.will_never_add(other, *rank))?;
        Some(format!("{rank} awaits completions or room from {other}"))
    }

    /// Checks the region, ends the node, and returns its host.
    pub fn close(self, model: &Model) -> Sim {
        let rank = self.books.rank;
        assert!(
            self.books.operations.is_empty(),
            "{rank} has operations that never completed"
        );
        if let Some((node, region)) = self.life {
            assert_eq!((self.sim.live().qps, self.sim.live().cm_ids), (0, 0));
            let (completed, started) = model.additions[rank];
            assert!((completed..=started).contains(&region.load(0).unwrap()));
            for (&(writer, _), &(len, seed)) in model
                .writes
                .iter()
                .filter(|((writer, to), _)| *to == rank && model.was_whole(*writer, rank))
            {
                let mut found = vec![0; len];
                region.read(area_of(writer), &mut found).unwrap();
                assert!(
                    found == pattern(len, seed),
                    "a put from {writer} to {rank} is not there"
                );
            }
            node.close().unwrap();
        }
        self.sim
    }
}

impl Books {
    fn rank_of(&self, peer: Peer) -> usize {
        let found = self
            .contacts
            .iter()
            .find(|(_, contact)| contact.peer == peer);
        *found.expect("an event names a handle that is not held").0
    }

    fn handle(&mut self, event: Event<'_>, model: &mut Model) {
        let rank = self.rank;
        trace!("{rank}: {event:?}");
        model.note(
            rank,
            match &event {
                Event::Message(message) => message.data().len(),
                _ => 0,
            },
        );
        match event {
            Event::Message(message) => model.arrived(
                self.rank_of(message.peer()),
                rank,
                message.tag().get(),
                Some(message.data()),
            ),
            Event::Incoming(incoming) if incoming.len() % 2 == 0 => {
                let buffer = vec![0; incoming.len()];
                incoming.land_in(buffer);
            }
            Event::Dropped { peer, tag, .. } => {
                model.arrived(self.rank_of(peer), rank, tag.get(), None)
            }
            Event::Refused { peer, error, .. } => {
                assert!(!model.is_undisturbed(rank, self.rank_of(peer)), "{error}")
            }
            Event::Completed(completion) => self.completed(completion, model),
            Event::Writable(peer) => {
                let contact = self.contacts.get_mut(&self.rank_of(peer)).unwrap();
                if contact.standing == Standing::Blocked {
                    contact.standing = Standing::Open;
                }
            }
            Event::Left(peer) => {
                assert!(
                    !model.is_undisturbed(rank, self.rank_of(peer)),
                    "a peer left unasked"
                );
                self.ended(peer, model);
            }
            Event::Lost { peer, error, .. } => {
                assert!(!model.is_undisturbed(rank, self.rank_of(peer)), "{error}");
                model.totals.peers_lost += 1;
                self.ended(peer, model);
            }
            Event::Deleted { peer, result, .. } => {
                let other = self.rank_of(peer);
                self.assert_nothing_pending(other);
                let contact = self.contacts.remove(&other).unwrap();
                // The other may have connected only after the deletion began.
                model.stop_listening(self.rank, other);
                if result.is_err() {
                    model.excuse(contact.stream);
                }
            }
            _ => {}
        }
    }

    fn ended(&mut self, peer: Peer, model: &mut Model) {
        let other = self.rank_of(peer);
        self.assert_nothing_pending(other);
        let contact = self.contacts.get_mut(&other).unwrap();
        model.excuse(contact.stream);
        if contact.standing != Standing::Deleting {
            contact.standing = Standing::Ended;
        }
    }

    fn assert_nothing_pending(&self, other: usize) {
        assert!(
            self.operations.values().all(|(to, _)| *to != other),
            "{} ended with {other} before its operations did",
            self.rank
        );
    }

    fn completed(&mut self, completion: Completion, model: &mut Model) {
        let (other, operation) = self
            .operations
            .remove(&completion.id)
            .expect("a second completion");
        model.totals.operations += 1;
        if let Err(error) = completion.result {
            model.account_for(self.rank, other, &error);
            if matches!(operation, Operation::Put) {
                model.torn.insert((self.rank, other));
            }
            return;
        }
        match operation {
            Operation::Get { offset, len } => {
                assert!(
                    completion.buffer.into_vec() == pattern(offset + len, other as u8)[offset..],
                    "a get read other bytes"
                );
            }
            Operation::Add => model.added_to(other, completion.previous.unwrap()),
            Operation::Send | Operation::Put => {}
        }
    }
}
