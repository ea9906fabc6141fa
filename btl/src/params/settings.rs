//! Gathering settings from their sources and matching them with declarations.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;
use std::path::{Path, PathBuf};

use super::file::{self, Shape};
use super::{Declaration, Entry, Kind, Origin, ParamError, Params, ValueError, equivalents, names};

/// What the user asked for, not yet read or checked. The [module](super) gives the precedence.
#[derive(Clone, Default)]
#[must_use]
pub struct Settings {
    files: Vec<PathBuf>,
    /// `None` stands for the process's own.
    environment: Option<Vec<(OsString, OsString)>>,
    values: Vec<(String, String)>,
}

impl Settings {
    /// Settings that come from the process's environment alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a TOML file of at most 1 MiB, which overrides those added before.
    ///
    /// It may be in UTF-8, or in UTF-16 with a byte-order mark, and have any line ending.
    /// Tables and dotted keys are the same,
    /// numbers may be quoted, and simple values such as `64k` need not be.
    pub fn file(mut self, path: impl Into<PathBuf>) -> Self {
        self.files.push(path.into());
        self
    }

    /// Sets one parameter, overriding every other source and earlier calls.
    pub fn set(mut self, name: impl Into<String>, value: impl fmt::Display) -> Self {
        self.values.push((name.into(), value.to_string()));
        self
    }

    /// Reads these variables in place of the process's environment.
    #[cfg(test)]
    pub(super) fn environment(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Self {
        let owned = variables
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()));
        self.environment = Some(owned.collect());
        self
    }

    /// Reads no environment variable, not even `BTL_CONFIG`.
    pub fn without_environment(mut self) -> Self {
        self.environment = Some(Vec::new());
        self
    }

    /// Reads every source and checks every value, also those that a later source overrides.
    pub fn resolve(&self, declarations: &[&'static dyn Declaration]) -> Result<Params, ParamError> {
        let mut resolver = Resolver::new(declarations)?;
        let variables = self.variables();

        let site_file = variables
            .get(names::CONFIG)
            .filter(|path| !path.is_empty())
            .map(Path::new);
        for path in site_file
            .into_iter()
            .chain(self.files.iter().map(PathBuf::as_path))
        {
            for setting in file::read(path)? {
                resolver.apply_from_file(setting)?;
            }
        }
        for (variable, value) in &variables {
            if !names::RESERVED.contains(&variable.as_str()) {
                resolver.apply_variable(variable, &value.to_string_lossy())?;
            }
        }
        for (name, value) in &self.values {
            match resolver.by_name(&names::canonical(name)) {
                Some(declaration) => resolver.apply(declaration, value, Origin::Code)?,
                None => return Err(resolver.unknown_name(name, Origin::Code)),
            }
        }
        Ok(resolver.params)
    }

    /// The variables with our prefix, sorted so that the first error is always the same one.
    fn variables(&self) -> BTreeMap<String, OsString> {
        let all = self
            .environment
            .clone()
            .unwrap_or_else(|| std::env::vars_os().collect());
        all.into_iter()
            .map(|(name, value)| (name.to_string_lossy().into_owned(), value))
            .filter(|(name, _)| name.starts_with(names::PREFIX))
            .collect()
    }
}

/// Leaves the environment out, because it holds the job's key.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("files", &self.files)
            .field("values", &self.values)
            .finish_non_exhaustive()
    }
}

/// The three lists run in parallel.
#[derive(Default)]
struct Resolver {
    declarations: Vec<&'static dyn Declaration>,
    names: Vec<String>,
    variables: Vec<String>,
    params: Params,
}

impl Resolver {
    fn new(declarations: &[&'static dyn Declaration]) -> Result<Self, ParamError> {
        let mut resolver = Self::default();
        for &declaration in declarations {
            let variable = declaration.variable();
            match resolver.by_variable(&variable) {
                Some(earlier) if std::ptr::addr_eq(earlier, declaration) => continue,
                Some(_) => {
                    return Err(ParamError::DeclaredTwice {
                        name: declaration.name(),
                    });
                }
                None => {}
            }
            resolver.declarations.push(declaration);
            resolver.names.push(names::canonical(declaration.name()));
            resolver.variables.push(variable);
            resolver.apply(declaration, declaration.default(), Origin::Default)?;
        }
        Ok(resolver)
    }

    fn by_name(&self, name: &str) -> Option<&'static dyn Declaration> {
        Some(self.declarations[self.names.iter().position(|known| known == name)?])
    }

    fn by_variable(&self, variable: &str) -> Option<&'static dyn Declaration> {
        let index = self
            .variables
            .iter()
            .position(|known| known.eq_ignore_ascii_case(variable))?;
        Some(self.declarations[index])
    }

    fn apply(
        &mut self,
        declaration: &'static dyn Declaration,
        value: &str,
        origin: Origin,
    ) -> Result<(), ParamError> {
        if value.contains(char::REPLACEMENT_CHARACTER) {
            return Err(malformed(declaration, value, origin, "text in UTF-8"));
        }
        self.params.entries.insert(
            declaration.name(),
            Entry::parse(declaration, value, origin)?,
        );
        Ok(())
    }

    fn apply_from_file(&mut self, setting: file::Setting) -> Result<(), ParamError> {
        let file::Setting {
            name,
            value,
            shape,
            origin,
        } = setting;
        let Some(declaration) = self.by_name(&name) else {
            if names::name_is_ours(&name, &self.names) {
                return Err(self.unknown_name(&name, origin));
            }
            self.ignore(name, origin);
            return Ok(());
        };
        let expected = match (shape, declaration.kind()) {
            (Shape::Single, _) | (Shape::Array, Kind::List) => {
                return self.apply(declaration, &value, origin);
            }
            (Shape::Nested, Kind::List) => "an array of plain values",
            (Shape::Array | Shape::Nested, _) => "one value, not an array",
        };
        Err(malformed(declaration, &value, origin, expected))
    }

    fn apply_variable(&mut self, variable: &str, value: &str) -> Result<(), ParamError> {
        let origin = Origin::Environment {
            variable: variable.into(),
        };
        if let Some(declaration) = self.by_variable(variable) {
            return self.apply(declaration, value, origin);
        }
        if names::variable_is_ours(variable, &self.names) {
            let similar = || names::nearest(&variable.to_ascii_uppercase(), &self.variables);
            let nearest = self.equivalent(variable).or_else(similar);
            let nearest = nearest.map(|index| self.variables[index].clone());
            return Err(ParamError::Unknown {
                name: variable.to_owned(),
                origin,
                nearest,
            });
        }
        self.ignore(variable.to_owned(), origin);
        Ok(())
    }

    /// The position of the parameter that Open MPI or NCCL knows by this name.
    fn equivalent(&self, name: &str) -> Option<usize> {
        let name = equivalents::parameter(name.trim())?;
        self.names.iter().position(|known| *known == name)
    }

    fn unknown_name(&self, name: &str, origin: Origin) -> ParamError {
        let similar = || names::nearest(&names::canonical(name), &self.names);
        let nearest = self.equivalent(name).or_else(similar);
        let nearest = nearest.map(|index| self.names[index].clone());
        ParamError::Unknown {
            name: name.to_owned(),
            origin,
            nearest,
        }
    }

    fn ignore(&mut self, name: String, origin: Origin) {
        tracing::debug!(?name, %origin, "no component of this program takes this setting");
        self.params.ignored.push((name, origin));
    }
}

fn malformed(
    declaration: &dyn Declaration,
    value: &str,
    origin: Origin,
    expected: &'static str,
) -> ParamError {
    let cause = ValueError::Malformed {
        expected,
        allowed: None,
    };
    ParamError::Invalid {
        name: declaration.name(),
        value: value.into(),
        origin,
        cause,
    }
}
