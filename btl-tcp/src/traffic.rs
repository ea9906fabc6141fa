//! Running totals.

/// An interface's place in [`Traffic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailId(usize);

#[derive(Debug)]
struct Rail {
    interface: String,
    sent: u64,
    received: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    rails: Vec<Rail>,
    writes: u64,
    reads: u64,
    pub(crate) polls: u64,
    pub(crate) stalls: u64,
}

impl Traffic {
    pub(crate) fn rail(&mut self, interface: &str) -> RailId {
        let known = self.rails.iter().position(|it| it.interface == interface);
        RailId(known.unwrap_or_else(|| {
            self.rails.push(Rail {
                interface: interface.to_owned(),
                sent: 0,
                received: 0,
            });
            self.rails.len() - 1
        }))
    }

    pub(crate) fn interface(&self, rail: RailId) -> &str {
        &self.rails[rail.0].interface
    }

    #[inline]
    pub(crate) fn wrote(&mut self, rail: RailId, len: usize) {
        self.writes += 1;
        self.rails[rail.0].sent += len as u64;
    }

    #[inline]
    pub(crate) fn read(&mut self, rail: RailId, len: usize) {
        self.reads += 1;
        self.rails[rail.0].received += len as u64;
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let calls = [
            ("writes", self.writes),
            ("reads", self.reads),
            ("polls", self.polls),
            ("stalls", self.stalls),
        ];
        let bytes = self.rails.iter().flat_map(|rail| {
            [
                (format!("bytes_sent.{}", rail.interface), rail.sent),
                (format!("bytes_received.{}", rail.interface), rail.received),
            ]
        });
        (calls.into_iter().map(|(name, n)| (name.to_owned(), n))).chain(bytes)
    }
}
