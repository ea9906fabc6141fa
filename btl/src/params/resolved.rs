//! Parameters once they have been checked.

use std::any::Any;
use std::collections::BTreeMap;
use std::error::Error;
use std::sync::Arc;

use super::{Declaration, Kind, Origin, Param, ParamError, ValueError};

/// A checked value for every declared parameter. The default value has only defaults.
#[derive(Clone, Debug, Default)]
pub struct Params {
    pub(super) entries: BTreeMap<&'static str, Entry>,
    pub(super) ignored: Vec<(String, Origin)>,
}

impl Params {
    /// The value of `param`; its default if it was not among the declarations resolved.
    ///
    /// # Panics
    ///
    /// Only in that last case, and only if the declaration refuses its own default.
    pub fn get<T: Clone + Send + Sync>(&self, param: &Param<T>) -> T {
        match self
            .entries
            .get(param.name())
            .and_then(|entry| entry.parsed.downcast_ref::<T>())
        {
            Some(value) => value.clone(),
            None => param
                .parse(param.default())
                .unwrap_or_else(|error| panic!("bad default for {}: {error}", param.name())),
        }
    }

    /// Where the value of `param` came from.
    pub fn origin(&self, param: &dyn Declaration) -> Origin {
        self.entries
            .get(param.name())
            .map_or(Origin::Default, |entry| entry.origin.clone())
    }

    /// An error for a value that is wrong only in context, such as beside another parameter's.
    pub(crate) fn reject(
        &self,
        param: &dyn Declaration,
        cause: impl Into<Box<dyn Error + Send + Sync>>,
    ) -> ParamError {
        ParamError::Invalid {
            name: param.name(),
            value: self
                .entries
                .get(param.name())
                .map_or(param.default(), Entry::value)
                .into(),
            origin: self.origin(param),
            cause: ValueError::Custom(cause.into().into()),
        }
    }

    /// Every parameter, in order of name.
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    /// The names in files and the environment that belong to no component of this program.
    pub fn ignored(&self) -> impl Iterator<Item = (&str, &Origin)> {
        self.ignored
            .iter()
            .map(|(name, origin)| (name.as_str(), origin))
    }
}

/// One parameter with its value.
#[derive(Clone, Debug)]
pub struct Entry {
    pub(super) declaration: &'static dyn Declaration,
    value: String,
    origin: Origin,
    parsed: Arc<dyn Any + Send + Sync>,
}

impl Entry {
    pub(super) fn parse(
        declaration: &'static dyn Declaration,
        value: &str,
        origin: Origin,
    ) -> Result<Self, ParamError> {
        match declaration.parse_any(value) {
            Ok(parsed) => Ok(Self {
                declaration,
                value: value.trim().to_owned(),
                origin,
                parsed,
            }),
            Err(cause) => Err(ParamError::Invalid {
                name: declaration.name(),
                value: value.into(),
                origin,
                cause,
            }),
        }
    }

    /// See [`Declaration::name`].
    pub fn name(&self) -> &'static str {
        self.declaration.name()
    }

    /// See [`Declaration::kind`].
    pub fn kind(&self) -> Kind {
        self.declaration.kind()
    }

    /// The value as it was written.
    pub fn value(&self) -> &str {
        &self.value
    }

    /// Where the value came from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// See [`Declaration::default`].
    pub fn default(&self) -> &'static str {
        self.declaration.default()
    }

    /// See [`Declaration::range`].
    pub fn range(&self) -> Option<String> {
        self.declaration.range()
    }

    /// See [`Declaration::help`].
    pub fn help(&self) -> &'static str {
        self.declaration.help()
    }

    /// See [`Declaration::variable`].
    pub fn variable(&self) -> String {
        self.declaration.variable()
    }
}
