//! Where a value came from.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use btl_help_text::printable;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// The declaration.
    Default,
    /// A configuration file.
    #[non_exhaustive]
    File {
        /// The file.
        path: Arc<Path>,
        /// The line, counted from 1.
        line: usize,
    },
    /// The environment.
    #[non_exhaustive]
    Environment {
        /// The variable's name.
        variable: Box<str>,
    },
    /// [`Settings::set`](super::Settings::set), which is also how a command line sets values.
    Code,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&match self {
            Self::Default => "default".to_owned(),
            Self::File { path, line } => format!("{}, line {line}", printable(path.display())),
            Self::Environment { variable } => format!("environment {}", printable(variable)),
            Self::Code => "code or command line".to_owned(),
        })
    }
}
