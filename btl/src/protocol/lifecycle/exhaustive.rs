//! Two nodes' lifecycles in every interleaving, up to a number of calls.
//!
//! Besides the calls, each step of a node and each frame's journey is a move of its own. So a node
//! may compute for any time between two steps, also between its last read and its release.

mod world;

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use world::{Call, Move, World};

/// The calls on both sides together. `BTL_TEST_DEPTH` sets another number.
const DEPTH: u8 = 4;

#[derive(Default)]
struct Search {
    /// Whether the search of each world seen is over.
    seen: HashMap<u64, bool>,
    path: Vec<Move>,
    /// The worlds in which only a further call would change anything.
    at_rest: u64,
}

impl Search {
    fn check(&self, verdict: Result<(), String>) {
        if let Err(broken) = verdict {
            panic!("{broken}, after {:?}", self.path);
        }
    }

    fn explore(&mut self, world: &World) {
        let key = BuildHasherDefault::<DefaultHasher>::default().hash_one(world);
        match self.seen.insert(key, true) {
            Some(true) => return,
            Some(false) => return self.check(Err("the nodes can go round for ever".into())),
            None => self.seen.insert(key, false),
        };
        let mut is_at_rest = true;
        for next_move in world.moves() {
            let mut next = world.clone();
            self.path.push(next_move);
            self.check(next.make(next_move));
            if next != *world {
                is_at_rest &= matches!(next_move, Move::Call(..));
                self.explore(&next);
            }
            self.path.pop();
        }
        if is_at_rest {
            self.at_rest += 1;
            self.check(world.check_at_rest());
        }
        self.seen.insert(key, true);
    }
}

fn explore_from(prelude: &[Move]) {
    let depth = std::env::var("BTL_TEST_DEPTH").map_or(DEPTH, |text| text.parse().unwrap());
    let mut search = Search::default();
    search.explore(&World::after(prelude, depth));
    let (worlds, at_rest) = (search.seen.len(), search.at_rest);
    println!("depth {depth}: {worlds} worlds, {at_rest} of them at rest");
    assert!(at_rest > 100);
}

#[test]
fn from_one_side_having_added_the_other() {
    explore_from(&[Move::Call(0, Call::Add)]);
}

#[test]
fn from_both_having_added_each_other() {
    explore_from(&[Move::Call(0, Call::Add), Move::Call(1, Call::Add)]);
}

#[test]
fn from_being_connected() {
    let add = |side| Move::Call(side, Call::Add);
    explore_from(&[add(0), add(1), Move::Call(0, Call::Send)]);
}
