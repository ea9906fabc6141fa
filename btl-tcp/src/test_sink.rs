//! A sink that keeps what an inbox delivers, for the tests and the fuzz target.

use btl::transport::{Admission, Cause, Done, Label, Limits, NodeId, Round, Sink};
use btl::{OpId, Peer};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Received {
    pub(crate) frames: Vec<(Label, Vec<u8>)>,
    pub(crate) fetched: Vec<Vec<u8>>,
}

impl Sink for Received {
    fn frame(&mut self, _: Peer, label: Label, payload: &[u8]) {
        self.frames.push((label, payload.to_vec()));
    }

    fn finished(&mut self, _: Peer, _: OpId, done: Done) {
        let Done::Get(landing) = done else {
            unreachable!()
        };
        self.fetched.push(landing.to_vec());
    }

    fn admit(&mut self, _: NodeId, _: Round) -> Admission {
        unreachable!()
    }

    fn connected(&mut self, _: Peer, _: Limits) {
        unreachable!()
    }

    fn failed(&mut self, _: Peer, _: Cause) {
        unreachable!()
    }
}
