//! The transports and parameters that the command line asks for.

use btl::params::{Entry, Origin, Params, Settings};
use btl::transport::Component;
use btl::{Builder, Node};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;

use crate::cli::Options;
use crate::failure::{Failure, Result};
use crate::report::Report;

pub(crate) const TRANSPORTS: &str = "btl.transports";

/// Options that have been checked, so that no rank is started only to refuse them.
pub(crate) struct Setup {
    settings: Settings,
    params: Params,
    pub(crate) report: Report,
    pub(crate) verbose: bool,
}

impl Setup {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        let mut settings = Settings::new();
        if let Some(file) = &options.config {
            settings = settings.file(file);
        }
        for (name, value) in &options.params {
            settings = settings.set(name, value);
        }
        if let Some(list) = &options.btl {
            if list.trim().is_empty() {
                return Err(Failure::Usage("--btl needs the name of a transport".into()));
            }
            settings = settings.set(TRANSPORTS, list);
        }
        Ok(Self {
            params: builder(&settings).params()?,
            settings,
            report: Report::new(options.json),
            verbose: options.verbose > 0,
        })
    }

    pub(crate) fn builder(&self) -> Builder {
        builder(&self.settings)
    }

    pub(crate) fn params(&self) -> &Params {
        &self.params
    }

    /// The value of a parameter, as it was written.
    pub(crate) fn value(&self, name: &str) -> &str {
        let mut entries = self.params.iter();
        entries
            .find(|entry| entry.name() == name)
            .map_or("", Entry::value)
    }

    /// The parameters that the environment would not give a child by itself.
    pub(crate) fn overrides(&self) -> impl Iterator<Item = &Entry> {
        self.params
            .iter()
            .filter(|entry| *entry.origin() != Origin::Default)
    }

    /// The transports that `--btl` allows.
    pub(crate) fn allowed(&self) -> impl Iterator<Item = &'static str> {
        let list = self.value(TRANSPORTS).trim().to_ascii_lowercase();
        let excludes = list.is_empty() || list.starts_with('^');
        let names = [Loopback.name(), Sm.name(), OpenIb.name(), Tcp.name()].into_iter();
        names.filter(move |name| {
            list.split([',', '^']).any(|named| named.trim() == *name) != excludes
        })
    }

    /// Whether the user asked for particular transports, rather than for whatever is there.
    pub(crate) fn names_transports(&self) -> bool {
        self.value(TRANSPORTS)
            .trim()
            .starts_with(|first| first != '^')
    }

    pub(crate) fn stays_in_process(&self) -> bool {
        self.allowed().all(|name| name == Loopback.name())
    }
}

fn builder(settings: &Settings) -> Builder {
    let builder = Node::builder()
        .with(Loopback)
        .with(Sm)
        .with(OpenIb)
        .with(Tcp);
    builder.settings(settings.clone())
}
