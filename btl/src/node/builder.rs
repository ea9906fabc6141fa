//! Choosing a node's transports and parameters, and opening it.

use std::cmp::Reverse;
use std::fmt;
use std::path::PathBuf;

use super::mode::Mode;
use super::poller::Poller;
use super::unanswered::Unanswered;
use super::{Closed, Node, Transport, random};
use crate::config::{self, Config};
use crate::help::{Help, printable, show};
use crate::params::{Declaration, Params, Settings, equivalents};
use crate::process::Process;
use crate::protocol::Engine;
use crate::transport::{
    Clock, Component, Context, Exclusivity, Finding, Identity, OpenError, Pool,
};
use crate::{Address, Error, HELP, Reasons, Result, Traffic};

/// Describes a [`Node`] that is yet to be opened.
#[derive(Default)]
#[must_use]
pub struct Builder {
    components: Vec<Box<dyn Component>>,
    settings: Settings,
    help: Help,
    clock: Clock,
    identity: Option<Identity>,
    admits_callers: bool,
}

#[derive(Debug, thiserror::Error)]
enum ChoiceError {
    #[error("there is no transport named \"{name}\"; this program has: {known}")]
    Unknown { name: String, known: String },
    #[error("\"{name}\" is Open MPI's name; here the list reads \"{equivalent}\"")]
    OpenMpi { name: String, equivalent: String },
    #[error("a ^ goes once, at the very front, and leaves out every transport named")]
    MisplacedCaret,
}

#[derive(Debug, thiserror::Error)]
#[error("left out by btl.transports")]
struct LeftOut;

/// What `btl.transports` says.
struct Choice {
    names: Vec<String>,
    excludes: bool,
}

impl Choice {
    fn new(mut names: Vec<String>, known: &[&str]) -> Result<Self, ChoiceError> {
        let excludes = names.first().is_none_or(|first| first.starts_with('^'));
        for name in &mut names {
            match name.strip_prefix('^') {
                Some(_) if !excludes => return Err(ChoiceError::MisplacedCaret),
                bare => *name = bare.unwrap_or(name).trim().to_ascii_lowercase(),
            }
        }
        if let Some(unknown) = names.iter().find(|it| !known.contains(&it.as_str())) {
            let (name, known) = (printable(unknown), known.join(", "));
            if equivalents::transport(unknown).is_none() {
                return Err(ChoiceError::Unknown { name, known });
            }
            let ours = names
                .iter()
                .map(|it| equivalents::transport(it).unwrap_or(it));
            let (caret, ours) = (
                if excludes { "^" } else { "" },
                Vec::from_iter(ours).join(","),
            );
            let equivalent = printable(format!("{caret}{ours}"));
            return Err(ChoiceError::OpenMpi { name, equivalent });
        }
        Ok(Self { names, excludes })
    }

    fn allows(&self, name: &str) -> bool {
        self.names.iter().any(|named| named == name) != self.excludes
    }
}

impl Builder {
    /// Adds a transport. The order does not matter: each peer gets the best that reaches it.
    pub fn with(mut self, component: impl Component + 'static) -> Self {
        self.components.push(Box::new(component));
        self.components
            .sort_by_key(|component| Reverse(component.exclusivity()));
        self
    }

    /// Sets a parameter, over the environment and any file.
    pub fn param(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        self.settings = self.settings.set(name, value);
        self
    }

    /// Reads parameters from a TOML file, which the environment and [`Builder::param`] override.
    pub fn config_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.settings = self.settings.file(path);
        self
    }

    /// Replaces all that was said about parameters so far.
    pub fn settings(mut self, settings: Settings) -> Self {
        self.settings = settings;
        self
    }

    /// Sends warnings somewhere other than standard error.
    pub fn help(mut self, help: Help) -> Self {
        self.help = help;
        self
    }

    /// Has the node add any caller that holds its address, with an
    /// [`Event::Admitted`](crate::Event::Admitted). Otherwise a caller waits for `add_procs`.
    pub fn admit_callers(mut self) -> Self {
        self.admits_callers = true;
        self
    }

    /// Makes the node repeatable: it goes by `clock`, and its identity follows from `seed`.
    #[cfg(any(test, feature = "testing"))]
    pub fn simulated(mut self, clock: Clock, seed: u64) -> Self {
        self.clock = clock;
        self.identity = Some(Identity::for_tests(seed));
        self
    }

    /// The parameters that the node would have, checked, without opening anything.
    pub fn params(&self) -> Result<Params> {
        self.resolve().map(|(params, _)| params)
    }

    /// Checks whether this host suits each transport that would be opened, best first.
    pub fn diagnose(&self) -> Result<Vec<(&'static str, Vec<Finding>)>> {
        let (params, choice) = self.resolve()?;
        let allowed = self.components.iter().filter(|c| choice.allows(c.name()));
        Ok(allowed.map(|c| (c.name(), c.diagnose(&params))).collect())
    }

    fn resolve(&self) -> Result<(Params, Choice)> {
        let mut declarations: Vec<&'static dyn Declaration> = config::all_params();
        let mut names = Vec::new();
        for component in &self.components {
            let name = component.name();
            let plain = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_';
            if !(1..=32).contains(&name.len()) || !name.bytes().all(plain) || names.contains(&name)
            {
                return Err(Error::TransportName { name });
            }
            names.push(name);
            declarations.extend(component.params());
        }
        let params = self.settings.resolve(&declarations)?;
        let choice = Choice::new(params.get(&config::TRANSPORTS), &names)
            .map_err(|error| params.reject(&config::TRANSPORTS, error))?;
        Ok((params, choice))
    }

    /// Opens the transports and returns the node.
    ///
    /// A transport that cannot be opened is left out, with a warning unless the host simply lacks
    /// its device. It is an error if that leaves none, or if `btl.transports` names transports to
    /// other processes and none of those opens.
    pub fn open(mut self) -> Result<Node> {
        let (params, choice) = self.resolve()?;
        let config = Config::new(&params);
        let identity = match self.identity.take() {
            Some(identity) => identity,
            None => Identity::here(random()?),
        };
        let pool =
            Pool::new(config.pool_size).map_err(|e| Error::system("map the staging pool", e))?;
        let (help, clock) = (self.help, self.clock);
        let context = Context {
            identity: &identity,
            params: &params,
            help: &help,
            clock: &clock,
            pool: &pool,
        };

        let (mut transports, mut closed, mut failures) = (Vec::new(), Vec::new(), Vec::new());
        let mut leaves_process = false;
        for component in &self.components {
            let (name, rank) = (component.name(), transports.len());
            if !choice.allows(name) {
                closed.push(Closed {
                    name,
                    cause: LeftOut.into(),
                    rank,
                });
                continue;
            }
            match component.open(&context) {
                Ok(module) => {
                    tracing::debug!(transport = name, "opened");
                    leaves_process |= component.exclusivity() < Exclusivity::PROCESS;
                    let past_traffic = Traffic::default();
                    transports.push(Transport {
                        module,
                        name,
                        due: true,
                        past_traffic,
                    });
                }
                Err(error) => {
                    tracing::debug!(transport = name, %error, "not opened");
                    let (OpenError::Absent(cause) | OpenError::Failed(cause)) = error.clone();
                    failures.push((name, cause.clone(), matches!(error, OpenError::Failed(_))));
                    closed.push(Closed { name, cause, rank });
                }
            }
        }
        if transports.is_empty() || (!choice.excludes && !leaves_process && !failures.is_empty()) {
            let reasons = match failures.is_empty() {
                true => closed
                    .into_iter()
                    .map(|closed| (closed.name, closed.cause))
                    .collect(),
                false => failures
                    .into_iter()
                    .map(|(name, cause, _)| (name, cause))
                    .collect(),
            };
            return Err(Error::NoTransport {
                reasons: Reasons(reasons),
            });
        }
        for (transport, cause, _) in failures.iter().filter(|(.., surprising)| *surprising) {
            show!(&help, HELP, "transport failed to open", transport, cause);
        }

        let entries: Vec<_> = transports
            .iter()
            .map(|t| (t.name, t.module.address()))
            .collect();
        let [a, b, c, d, ..] = identity.node().to_bytes();
        let first_generation = u32::from_le_bytes([a, b, c, d]);
        let process = Process::current();
        let address = Address::new(&identity, &entries)?;
        Ok(Node {
            unanswered: Unanswered::new(address.clone(), self.admits_callers),
            address,
            poller: Poller::new(transports.iter().map(|t| t.module.descriptor()))
                .map_err(|error| Error::system("set up the node's descriptor", error))?,
            engine: Engine::new(config, pool, transports.len(), first_generation, process),
            transports,
            closed,
            pace: Default::default(),
            clock,
            mode: Mode::new(process),
            kept: Default::default(),
            set_aside: Default::default(),
            paths: Default::default(),
            services: None,
            tick: Default::default(),
            batch: Default::default(),
            service_now: true,
            stall_check: None,
            params,
            help,
            is_abandoned: false,
        })
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transports: Vec<_> = self.components.iter().map(|c| c.name()).collect();
        f.debug_struct("Builder")
            .field("transports", &transports)
            .finish_non_exhaustive()
    }
}
