//! What a component says about each of its parameters.

use std::any::Any;
use std::error::Error;
use std::fmt;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::ValueError;
use super::value::{self, Kind, Rule};

/// A parameter whose value is a `T`. Declare it as a `static`.
///
/// Its name is `section.key` in lower case, where the section is the component's name. Its default
/// is written as a user would write a value.
pub struct Param<T: 'static> {
    name: &'static str,
    default: &'static str,
    help: &'static str,
    rule: Rule,
    parser: &'static dyn Parser<T>,
}

impl<T> Param<T> {
    /// A value that `parse` reads, such as `&MyType::from_str`.
    ///
    /// Its error comes back inside [`ValueError::Custom`].
    pub const fn custom<F, E>(
        name: &'static str,
        default: &'static str,
        parse: &'static F,
        help: &'static str,
    ) -> Self
    where
        F: Fn(&str) -> Result<T, E> + Sync,
        E: Error + Send + Sync + 'static,
    {
        Self {
            name,
            default,
            help,
            rule: Rule::Custom,
            parser: parse,
        }
    }

    pub(super) fn parse(&self, text: &str) -> Result<T, ValueError> {
        self.parser.parse(&self.rule, text.trim())
    }
}

impl Param<usize> {
    /// A number of bytes, as [`parse_size`](super::parse_size) reads it.
    pub const fn size(
        name: &'static str,
        default: &'static str,
        range: RangeInclusive<usize>,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::Size(range),
            parser: &Builtin(value::size),
        }
    }
}

impl Param<u32> {
    /// A whole number, in decimal or after `0x`.
    pub const fn count(
        name: &'static str,
        default: &'static str,
        range: RangeInclusive<u32>,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::Count(range),
            parser: &Builtin(value::count),
        }
    }
}

impl Param<bool> {
    /// `true`, `yes`, `on` or `1`; `false`, `no`, `off` or `0`.
    pub const fn flag(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::Flag,
            parser: &Builtin(value::flag),
        }
    }
}

impl Param<Duration> {
    /// A number and a unit: `ns`, `us`, `ms`, `s`, `min` or `h`.
    pub const fn duration(
        name: &'static str,
        default: &'static str,
        range: RangeInclusive<Duration>,
        help: &'static str,
    ) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::Duration(range),
            parser: &Builtin(value::duration),
        }
    }
}

impl Param<String> {
    /// Any text, without the white space around it.
    pub const fn text(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::Text,
            parser: &Builtin(value::text),
        }
    }
}

impl Param<Vec<String>> {
    /// Items separated by commas, or a TOML array. It may be empty.
    pub const fn list(name: &'static str, default: &'static str, help: &'static str) -> Self {
        Self::list_of(name, default, &[], help)
    }

    /// A [list](Self::list) whose items are among `choices`, and come back spelled as there.
    pub const fn list_of(
        name: &'static str,
        default: &'static str,
        choices: &'static [&'static str],
        help: &'static str,
    ) -> Self {
        Self {
            name,
            default,
            help,
            rule: Rule::List(choices),
            parser: &Builtin(value::list),
        }
    }
}

impl<T> fmt::Debug for Param<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Param").field(&self.name).finish()
    }
}

trait Parser<T>: Sync {
    fn parse(&self, rule: &Rule, text: &str) -> Result<T, ValueError>;
}

struct Builtin<T>(fn(&Rule, &str) -> Result<T, ValueError>);

impl<T> Parser<T> for Builtin<T> {
    fn parse(&self, rule: &Rule, text: &str) -> Result<T, ValueError> {
        (self.0)(rule, text)
    }
}

impl<T, E, F> Parser<T> for F
where
    F: Fn(&str) -> Result<T, E> + Sync,
    E: Error + Send + Sync + 'static,
{
    fn parse(&self, _: &Rule, text: &str) -> Result<T, ValueError> {
        self(text).map_err(|error| ValueError::Custom(Arc::new(error)))
    }
}

/// A [`Param`] of any type, so that a component can list all of its own.
pub trait Declaration: sealed::Erased + fmt::Debug + Sync {
    /// Its name, `section.key`.
    fn name(&self) -> &'static str;

    /// The type of its value.
    fn kind(&self) -> Kind;

    /// Its default, as written in the declaration.
    fn default(&self) -> &'static str;

    /// The values it allows, such as `64 to 1m`, if it allows fewer than its kind does.
    fn range(&self) -> Option<String>;

    /// What it is for.
    fn help(&self) -> &'static str;

    /// The environment variable that sets it.
    fn variable(&self) -> String {
        super::names::variable(self.name())
    }
}

impl<T: Send + Sync> Declaration for Param<T> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kind(&self) -> Kind {
        self.rule.kind()
    }

    fn default(&self) -> &'static str {
        self.default
    }

    fn range(&self) -> Option<String> {
        self.rule.range()
    }

    fn help(&self) -> &'static str {
        self.help
    }
}

impl<T: Send + Sync> sealed::Erased for Param<T> {
    fn parse_any(&self, text: &str) -> Result<Arc<dyn Any + Send + Sync>, ValueError> {
        Ok(Arc::new(self.parse(text)?))
    }
}

#[doc(hidden)]
mod sealed {
    use super::{Any, Arc, ValueError};

    pub trait Erased {
        fn parse_any(&self, text: &str) -> Result<Arc<dyn Any + Send + Sync>, ValueError>;
    }
}
