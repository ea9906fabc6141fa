//! Results on standard output: tables, or one JSON object a line.

mod plot;
mod progress;

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use serde_json::Value;

pub(crate) use self::plot::Plot;
pub(crate) use self::progress::Progress;
use crate::failure::{Failure, Result};

/// Standard output. Commands say everything in both forms, and the other one is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    Text,
    Json,
    /// For all ranks but the one that prints the results.
    Silent,
}

impl Report {
    pub(crate) fn new(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }

    pub(crate) fn only_if(self, speaks: bool) -> Self {
        if speaks { self } else { Self::Silent }
    }

    pub(crate) fn text(self, line: impl Display) -> Result<()> {
        self.write(Self::Text, line)
    }

    /// Prints a line of a table whose columns are as wide as `widths`; the first is on the left.
    pub(crate) fn cells(self, widths: &[usize], cells: &[&dyn Display]) -> Result<()> {
        let mut line = String::new();
        for (index, (cell, &width)) in cells.iter().zip(widths).enumerate() {
            let cell = cell.to_string();
            let _ = match index {
                0 => write!(line, "{cell:<width$}"),
                _ => write!(line, " {cell:>width$}"),
            };
        }
        self.text(line)
    }

    pub(crate) fn json(self, row: Row) -> Result<()> {
        self.write(Self::Json, format_args!("{{{}}}", row.0))
    }

    fn write(self, form: Self, line: impl Display) -> Result<()> {
        if self != form {
            return Ok(());
        }
        writeln!(io::stdout(), "{line}").map_err(|cause| match cause.kind() {
            // A reader such as `head` has seen enough.
            io::ErrorKind::BrokenPipe => Failure::Shown,
            _ => Failure::io("write to standard output")(cause),
        })
    }
}

/// A JSON object whose fields keep their order, `test` first.
#[derive(Clone)]
pub(crate) struct Row(String);

impl Row {
    pub(crate) fn new(test: &str) -> Self {
        Self(format!(r#""test":{}"#, Value::from(test)))
    }

    pub(crate) fn with(mut self, name: &str, value: impl Into<Value>) -> Self {
        let _ = write!(self.0, ",{}:{}", Value::from(name), value.into());
        self
    }
}
