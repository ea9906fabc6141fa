//! One node of the job, and the calls it makes.

use std::time::Duration;

use btl::help::Help;
use btl::{Access, Builder, Error, Node, Peer, Region, Status, Tag};
use btl_openib::verbs::sim::Sim;
use fastrand::Rng;

use super::books::{Books, Contact, Operation, Standing};
use super::model::{Card, Fate, Model};
use super::streams::{StreamId, pattern};

/// A region is a counter, then this many bytes that never change, then as many for each writer.
const AREA: usize = 40_000;
const CONSTANT: usize = 8;

fn area_of(writer: usize) -> usize {
    CONSTANT + AREA * (1 + writer)
}

pub struct Member {
    pub sim: Sim,
    /// `None` once it has died or closed.
    life: Option<(Node, Region)>,
    /// It closes as soon as its deletions are over.
    is_closing: bool,
    help: Help,
    warnings: u64,
    books: Books,
}

fn length(rng: &mut Rng, most: usize) -> usize {
    let bound = [16, 300, 5000, most][rng.usize(..4)];
    rng.usize(..=bound)
}

impl Member {
    pub fn new(
        rank: usize,
        members: usize,
        sim: Sim,
        builder: Builder,
        inbox_limit: usize,
    ) -> Self {
        let help = Help::callback(move |message| trace!("{rank}: {message}"));
        let builder = builder.param("btl.inbox_limit", inbox_limit);
        let mut node = builder.help(help.clone()).open().unwrap();
        let mut memory = vec![0; area_of(members)];
        memory[CONSTANT..][..AREA].copy_from_slice(&pattern(AREA, rank as u8));
        let region = node.register_region(memory, Access::ALL).unwrap();
        Self {
            sim,
            life: Some((node, region)),
            is_closing: false,
            help,
            warnings: 0,
            books: Books {
                rank,
                inbox_limit,
                ..Books::default()
            },
        }
    }

    pub fn card(&self) -> Card {
        let (node, region) = self.life.as_ref().unwrap();
        Card {
            address: node.address().clone(),
            key: region.key(),
        }
    }

    pub fn die(&mut self, model: &mut Model) {
        if self.life.is_some() {
            self.sim.kill();
            self.life = None;
            self.books.contacts.clear();
            self.books.operations.clear();
            model.fates[self.books.rank] = Fate::Dead;
            model.streams.bury(self.books.rank);
        }
    }

    pub fn progress(&mut self, model: &mut Model) {
        let Some((node, _)) = &mut self.life else {
            return;
        };
        node.progress(|event| self.books.handle(event, model))
            .unwrap();
        if self.is_closing && node.peers().count() == 0 {
            self.close(model);
        }
    }

    pub fn arm(&mut self) {
        let _ = self.life.as_mut().map(|(node, _)| node.arm());
    }

    /// Adds them, whatever state their earlier handles are in.
    pub fn add(&mut self, others: &[usize], model: &mut Model) {
        let (Some((node, _)), false) = (&mut self.life, self.is_closing) else {
            return;
        };
        let rank = self.books.rank;
        let others: Vec<_> = others.iter().copied().filter(|it| *it != rank).collect();
        let addresses: Vec<_> = others
            .iter()
            .map(|&other| model.cards[other].address.clone())
            .collect();
        let held = node.peers().count();
        match node.add_procs(&addresses) {
            Ok(peers) => {
                for (other, peer) in others.into_iter().zip(peers) {
                    trace!("{rank} adds {other} as {peer}");
                    self.books.latest.insert(other, peer);
                    self.books.contacts.entry(peer).or_insert_with(|| {
                        let standing = match node.route(peer).unwrap().status {
                            Status::Ended(error) => {
                                model.account_for(rank, other, &error);
                                Standing::Ended
                            }
                            _ => Standing::Open,
                        };
                        Contact::new(other, model.streams.open(rank, other), standing)
                    });
                }
            }
            Err(error) => {
                assert!(model.is_afflicted(rank, rank), "{error}");
                assert_eq!(node.peers().count(), held);
                model.totals.adds_refused += 1;
            }
        }
        let warnings = self.help.count(btl_openib::CATALOGS[2], "CQ resized lower");
        model.totals.resized_lower += warnings - std::mem::replace(&mut self.warnings, warnings);
    }

    fn has_usable(&mut self, other: usize) -> bool {
        let contact = self.books.contact_of(other);
        contact.is_some_and(|(_, it)| matches!(it.standing, Standing::Open | Standing::Blocked))
    }

    /// Adds the others one at a time. Those it cannot add will wait for it in vain.
    pub fn add_everyone(&mut self, model: &mut Model) {
        let rank = self.books.rank;
        for other in (0..model.cards.len()).filter(|&other| other != rank) {
            if self.life.is_none() || self.has_usable(other) || model.will_never_add(rank, other) {
                continue;
            }
            if !model.has_tried_enough(rank, other) {
                self.add(&[other], model);
            }
            if !self.has_usable(other) {
                model.ignore(rank, other);
            }
        }
    }

    pub fn delete(&mut self, other: usize, model: &mut Model) {
        let rank = self.books.rank;
        if let (Some((node, _)), Some((peer, contact))) =
            (&mut self.life, self.books.contact_of(other))
        {
            trace!("{rank} deletes {other}");
            // A first deletion may be over, with its event still to come.
            let begun = node.begin_del_procs(&[peer]);
            assert!(begun.is_ok() || contact.standing == Standing::Deleting);
            contact.standing = Standing::Deleting;
            contact.deleted_at.get_or_insert(model.clock.now());
            model.note_deletion(rank, other);
        }
    }

    /// Does what `close_with` does, without blocking the job.
    pub fn begin_close(&mut self, model: &mut Model) {
        self.is_closing = true;
        (0..model.cards.len()).for_each(|other| self.delete(other, model));
    }

    pub fn start_hoarding(&mut self) {
        self.books.is_hoarding = true;
    }

    pub fn empty_inbox(&mut self) {
        self.books.is_hoarding = false;
        if let Some((node, _)) = &mut self.life {
            for (&peer, contact) in &mut self.books.contacts {
                for len in contact.inbox.drain(..) {
                    node.release(peer, len);
                }
            }
        }
    }

    /// Starts something on an open contact, and notes a refusal.
    fn start<T>(
        &mut self,
        other: usize,
        model: &mut Model,
        call: impl FnOnce(&mut Node, Peer, StreamId) -> btl::Result<T>,
    ) -> Option<(Peer, StreamId, T)> {
        let rank = self.books.rank;
        let (node, _) = self.life.as_mut()?;
        let (peer, contact) = self.books.contact_of(other)?;
        if contact.standing != Standing::Open {
            return None;
        }
        match call(node, peer, contact.stream) {
            Ok(started) => return Some((peer, contact.stream, started)),
            Err(Error::WouldBlock { .. }) => contact.standing = Standing::Blocked,
            Err(error) => model.account_for(rank, other, &error),
        }
        None
    }

    pub fn send(&mut self, other: usize, rng: &mut Rng, model: &mut Model) {
        let (len, seed, owned) = (length(rng, 100_000), rng.u8(..), rng.u8(..4) == 0);
        let started = self.start(other, model, |node, peer, stream| {
            let (tag, data) = (Tag::new(stream.0), pattern(len, seed));
            match owned {
                true => Ok(Some(node.send_owned(peer, tag, data)?)),
                false => node.send(peer, tag, &data).map(|()| None),
            }
        });
        if let Some((peer, stream, id)) = started {
            trace!("{} sends {other} {len} bytes", self.books.rank);
            model.streams.sent(stream, (len, seed));
            (self.books.operations).extend(id.map(|id| (id, (peer, Operation::Send))));
        }
    }

    /// Sends up to `count` short messages, in a batching scope or not.
    pub fn burst(&mut self, other: usize, count: usize, rng: &mut Rng, model: &mut Model) {
        let (mut sent, is_scoped) = (Vec::new(), rng.bool());
        self.start(other, model, |node, peer, stream| {
            let mut send_all = |node: &mut Node| {
                (0..count).try_for_each(|_| {
                    let (len, seed) = (rng.usize(..64), rng.u8(..));
                    node.send(peer, Tag::new(stream.0), &pattern(len, seed))?;
                    sent.push((stream, (len, seed)));
                    Ok(())
                })
            };
            match is_scoped {
                true => node.batch(send_all),
                false => send_all(node),
            }
        });
        trace!(
            "{} sends {other} a burst of {}",
            self.books.rank,
            sent.len()
        );
        for (stream, contents) in sent {
            model.streams.sent(stream, contents);
        }
    }

    pub fn one_sided(&mut self, other: usize, rng: &mut Rng, model: &mut Model) {
        let (len, seed, rank) = (length(rng, AREA), rng.u8(..), self.books.rank);
        let offset = rng.usize(..=AREA - len);
        let is_put = |(to, operation): &(Peer, Operation)| {
            self.books.contacts[to].other == other && matches!(operation, Operation::Put(_))
        };
        let operation = match rng.u8(..3) {
            0 if !self.books.operations.values().any(is_put) => Operation::Put((len, seed)),
            1 => Operation::Get { offset, len },
            _ => Operation::Add,
        };
        let key = &model.cards[other].key.clone();
        let started = self.start(other, model, |node, peer, _| match operation {
            Operation::Put(_) => {
                Ok(node.put(peer, key, area_of(rank) as u64, pattern(len, seed))?)
            }
            Operation::Get { .. } => {
                Ok(node.get(peer, key, (CONSTANT + offset) as u64, vec![0; len])?)
            }
            _ => node.fetch_add(peer, key, 0, 1),
        });
        if let Some((peer, _, id)) = started {
            trace!("{rank} starts {operation:?} on {other} as {id:?}");
            match operation {
                Operation::Put(_) => drop(model.writes.remove(&(rank, other))),
                Operation::Add => model.additions[other].1 += 1,
                _ => {}
            }
            assert!(
                self.books
                    .operations
                    .insert(id, (peer, operation))
                    .is_none()
            );
        }
    }

    /// The stream to `other`, if messages flow and no inbox fills.
    pub fn open_stream(&mut self, other: usize) -> Option<StreamId> {
        let (node, _) = self.life.as_ref().filter(|_| !self.books.is_hoarding)?;
        let (peer, contact) = self.books.contact_of(other)?;
        let is_up = matches!(node.route(peer).ok()?.status, Status::Connected { .. });
        (is_up && contact.standing == Standing::Open).then_some(contact.stream)
    }

    /// Whether all that was accepted for `other` has left.
    pub fn has_sent(&mut self, other: usize, model: &mut Model) -> bool {
        let ((node, _), peer) = (self.life.as_mut().unwrap(), self.books.latest[&other]);
        let handler = |event: btl::Event<'_>| self.books.handle(event, model);
        node.wait_sent(peer, Duration::ZERO, handler).unwrap()
    }

    pub fn deleting(&self) -> Option<String> {
        let mut contacts = self.books.contacts.values();
        let other = contacts.find(|it| it.standing == Standing::Deleting)?.other;
        Some(format!("{} is deleting {other}", self.books.rank))
    }

    pub fn closing(&self) -> Option<String> {
        (self.is_closing && self.life.is_some()).then(|| format!("{} closes", self.books.rank))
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
            .values()
            .filter(|it| it.standing == Standing::Blocked);
        let awaited = operations.values().map(|(peer, _)| &contacts[peer]);
        let mut others = awaited.chain(blocked).map(|contact| contact.other);
        let other = others.find(|&other| !model.will_never_add(other, *rank))?;
        Some(format!("{rank} awaits completions or room from {other}"))
    }

    /// Checks the region, and ends the node.
    fn close(&mut self, model: &mut Model) {
        let rank = self.books.rank;
        trace!("{rank} has closed");
        let (node, region) = self.life.take().unwrap();
        assert!(
            self.books.operations.is_empty(),
            "{rank} has operations that never completed"
        );
        assert_eq!((self.sim.live().qps, self.sim.live().cm_ids), (0, 0));
        let (completed, started) = model.additions[rank];
        assert!((completed..=started).contains(&region.load(0).unwrap()));
        for writer in 0..model.cards.len() {
            if let Some(&(len, seed)) = model.writes.get(&(writer, rank)) {
                let mut found = vec![0; len];
                region.read(area_of(writer), &mut found).unwrap();
                assert!(
                    found == pattern(len, seed),
                    "a put from {writer} to {rank} is not there"
                );
            }
        }
        node.close().unwrap();
        model.fates[rank] = Fate::Closed;
    }
}
