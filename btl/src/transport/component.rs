//! A kind of transport, before it is opened.

use super::{Cause, Clock, Identity, Module, Pool};
use crate::help::Help;
use crate::params::{Declaration, Params};

/// A kind of transport. Hand one to `Builder::with`; the node opens it into a [`Module`].
pub trait Component: Send {
    /// The name in addresses, in `--btl` lists and in front of parameters: up to 32 lower-case
    /// ASCII letters, digits and underscores.
    fn name(&self) -> &'static str;

    /// Of the transports that reach a peer, the one with the highest exclusivity serves it.
    fn exclusivity(&self) -> Exclusivity;

    /// The parameters that [`Component::open`] reads.
    fn params(&self) -> &'static [&'static dyn Declaration] {
        &[]
    }

    /// Claims what the transport needs in order to be reached. It should connect to nothing.
    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError>;

    /// Checks whether this host suits the transport, without opening it.
    fn diagnose(&self, _params: &Params) -> Vec<Finding> {
        Vec::new()
    }
}

/// A transport's rank among those that reach the same peer; higher wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Exclusivity(pub u32);

impl Exclusivity {
    /// For transports within one process.
    pub const PROCESS: Self = Self(4000);
    /// For transports within one host.
    pub const HOST: Self = Self(3000);
    /// For RDMA fabrics.
    pub const FABRIC: Self = Self(2000);
    /// For transports that reach anything, more slowly.
    pub const NETWORK: Self = Self(1000);
}

/// What a node offers a transport that it is opening. Clone what the module must keep.
#[derive(Debug)]
#[non_exhaustive]
pub struct Context<'a> {
    /// The node's own identity.
    pub identity: &'a Identity,
    /// The values of the node's and all its transports' parameters.
    pub params: &'a Params,
    /// Where warnings go.
    pub help: &'a Help,
    /// The time to go by.
    pub clock: &'a Clock,
    /// The node's staging memory.
    pub pool: &'a Pool,
}

/// Why a transport did not open. The node goes on with the others, if there are any.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// This host lacks what the transport runs on. That is normal, and no warning is shown.
    #[error("{0}")]
    Absent(Cause),
    /// The transport ought to work here and does not. The node warns.
    #[error("{0}")]
    Failed(Cause),
}

/// The result of one check by [`Component::diagnose`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// How much it matters.
    pub severity: Severity,
    /// What was checked, such as `mlx5_0 port 1`.
    pub subject: String,
    /// What was found.
    pub detail: String,
    /// What to type or change, unless all is well.
    pub remedy: Option<String>,
}

/// How much a [`Finding`] matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Severity {
    /// All is well.
    Fine,
    /// The transport is absent, slower than it could be, or will fail in a large job.
    Warning,
    /// The transport ought to work here and cannot.
    Problem,
}

impl Finding {
    /// A check that passed.
    pub fn fine(subject: impl Into<String>, detail: impl Into<String>) -> Self {
        Self {
            severity: Severity::Fine,
            subject: subject.into(),
            detail: detail.into(),
            remedy: None,
        }
    }

    /// A finding of [`Severity::Warning`].
    pub fn warning(
        subject: impl Into<String>,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            severity: Severity::Warning,
            remedy: Some(remedy.into()),
            ..Self::fine(subject, detail)
        }
    }

    /// A finding of [`Severity::Problem`].
    pub fn problem(
        subject: impl Into<String>,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self {
            severity: Severity::Problem,
            ..Self::warning(subject, detail, remedy)
        }
    }
}
