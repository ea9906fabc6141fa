//! What can be wrong with a setting.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use btl_help_text::printable;

use super::Origin;

/// Why [`Settings::resolve`](super::Settings::resolve) refused its input.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ParamError {
    /// No component declares this name.
    #[error(
        "unknown parameter `{}` ({origin}){}",
        printable(name),
        suffix("; the nearest known is `", nearest, "`")
    )]
    #[non_exhaustive]
    Unknown {
        /// The name as it was given.
        name: String,
        /// Where it was given.
        origin: Origin,
        /// The most similar declared name, or its variable if the environment gave this one.
        nearest: Option<String>,
    },
    /// The parameter does not take this value.
    #[error("bad value `{}` for {name} ({origin}): {cause}", printable(value))]
    #[non_exhaustive]
    Invalid {
        /// The parameter.
        name: &'static str,
        /// The value as it was given.
        value: Box<str>,
        /// Where it was given.
        origin: Origin,
        /// What is wrong with it.
        cause: ValueError,
    },
    /// A configuration file cannot be used.
    #[error("configuration file {}{}: {cause}", printable(path.display()), suffix(", line ", line, ""))]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// The line at fault, counted from 1, if there is one.
        line: Option<usize>,
        /// What is wrong with it.
        cause: FileError,
    },
    /// Two different declarations have the same name or environment variable.
    #[error("two parameters are declared as {name}; a component must keep to its own section")]
    #[non_exhaustive]
    DeclaredTwice {
        /// The later one's name.
        name: &'static str,
    },
}

/// Why a piece of text is not a value of the wanted kind.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    /// It is not written as that kind is.
    #[error("expected {expected}{}", suffix("; allowed: ", allowed, ""))]
    #[non_exhaustive]
    Malformed {
        /// How the kind is written.
        expected: &'static str,
        /// The allowed range, if there is one.
        allowed: Option<String>,
    },
    /// It is too small or too large.
    #[error("out of range; allowed: {allowed}")]
    #[non_exhaustive]
    OutOfRange {
        /// The allowed range.
        allowed: String,
    },
    /// An item of a list is none of the choices.
    #[error("`{}` is not one of {}", printable(item), choices.join(", "))]
    #[non_exhaustive]
    NotAChoice {
        /// The item.
        item: String,
        /// The choices.
        choices: &'static [&'static str],
    },
    /// The component refused it, with an error that can be downcast to the component's type.
    #[error("{0}")]
    Custom(Arc<dyn Error + Send + Sync>),
}

/// Why a configuration file cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// It cannot be opened or read.
    #[error("cannot be read: {0}")]
    Unreadable(Arc<io::Error>),
    /// It is longer than any configuration needs to be.
    #[error("is larger than the limit of {limit} bytes")]
    #[non_exhaustive]
    TooLarge {
        /// The most bytes a file may have.
        limit: usize,
    },
    /// It holds zero bytes.
    #[error("holds zero bytes; save it as UTF-8, or as UTF-16 with a byte-order mark")]
    NotText,
    /// A line is not TOML.
    #[error("{}, in `{}`", printable(problem), printable(text))]
    #[non_exhaustive]
    Syntax {
        /// What the parser found.
        problem: String,
        /// The line.
        text: String,
    },
    /// A parameter is set twice, under names that differ only in spelling.
    #[error("`{}` is already set on line {first_line}", printable(name))]
    #[non_exhaustive]
    SetTwice {
        /// The parameter.
        name: String,
        /// The line that set it first.
        first_line: usize,
    },
}

fn suffix(before: &str, value: &Option<impl std::fmt::Display>, after: &str) -> String {
    value
        .as_ref()
        .map_or_else(String::new, |value| format!("{before}{value}{after}"))
}
