//! The connection methods of `openib.cpc_include`.

use std::fmt;

/// How the path between two ports is found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    /// From the LIDs and GIDs in the two addresses.
    Socket,
    /// By rdma_cm, from IP addresses.
    RdmaCm,
}

impl Method {
    /// In order of preference.
    pub(crate) const ALL: [Self; 2] = [Self::Socket, Self::RdmaCm];
    pub(crate) const NAMES: [&str; 2] = ["socket", "rdmacm"];

    pub(crate) fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

/// A set of methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Methods(pub(crate) u8);

impl Methods {
    pub(crate) const ALL: Self = Self(3);

    pub(crate) fn filter(self, mut keep: impl FnMut(Method) -> bool) -> Self {
        Self(self.iter().filter(|&m| keep(m)).map(|m| 1 << m as u8).sum())
    }

    pub(crate) fn contains(self, method: Method) -> bool {
        self.0 & 1 << method as u8 != 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Method> {
        Method::ALL.into_iter().filter(move |&m| self.contains(m))
    }
}

impl fmt::Display for Methods {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Method::name).collect::<Vec<_>>().join(","))
    }
}
