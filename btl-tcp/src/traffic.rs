//! Running totals.

/// An interface's place in [`Traffic`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct InterfaceId(usize);

#[derive(Debug)]
struct InterfaceTotals {
    interface: String,
    sent: u64,
    received: u64,
}

#[derive(Debug, Default)]
pub(crate) struct Traffic {
    interfaces: Vec<InterfaceTotals>,
    writes: u64,
    reads: u64,
    pub(crate) polls: u64,
    pub(crate) stalls: u64,
}

impl Traffic {
    pub(crate) fn id_of(&mut self, interface: &str) -> InterfaceId {
        let known = self
            .interfaces
            .iter()
            .position(|it| it.interface == interface);
        InterfaceId(known.unwrap_or_else(|| {
            self.interfaces.push(InterfaceTotals {
                interface: interface.to_owned(),
                sent: 0,
                received: 0,
            });
            self.interfaces.len() - 1
        }))
    }

    pub(crate) fn interface(&self, id: InterfaceId) -> &str {
        &self.interfaces[id.0].interface
    }

    #[inline]
    pub(crate) fn wrote(&mut self, id: InterfaceId, len: usize) {
        self.writes += 1;
        self.interfaces[id.0].sent += len as u64;
    }

    #[inline]
    pub(crate) fn read(&mut self, id: InterfaceId, len: usize) {
        self.reads += 1;
        self.interfaces[id.0].received += len as u64;
    }

    pub(crate) fn counters(&self) -> impl Iterator<Item = (String, u64)> {
        let calls = [
            ("writes", self.writes),
            ("reads", self.reads),
            ("polls", self.polls),
            ("stalls", self.stalls),
        ];
        let bytes = self.interfaces.iter().flat_map(|totals| {
            [
                (format!("bytes_sent.{}", totals.interface), totals.sent),
                (
                    format!("bytes_received.{}", totals.interface),
                    totals.received,
                ),
            ]
        });
        (calls.into_iter().map(|(name, n)| (name.to_owned(), n))).chain(bytes)
    }
}
