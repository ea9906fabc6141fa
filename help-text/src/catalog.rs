//! Catalogs of topics, and the checks the compiler runs on them.

use std::fmt;

use crate::message::{HOST, Message};
use crate::syntax::{self, Line, Piece, Placeholders, same};

/// A named set of help topics. The [crate documentation](crate) gives the template syntax.
#[derive(Clone, Copy, Debug)]
pub struct Catalog {
    name: &'static str,
    source: &'static str,
}

impl Catalog {
    /// Declares a catalog.
    ///
    /// # Panics
    ///
    /// If `source` is malformed. In a `static` that is a compile error.
    pub const fn new(name: &'static str, source: &'static str) -> Self {
        if let Err(error) = Self::validate(source) {
            refuse(&["help catalog `", name, "`: ", error.cause, ": ", error.text]);
        }
        Self {
            name,
            source: without_byte_order_mark(source),
        }
    }

    /// Checks the syntax of a catalog's text. For the fuzz target.
    #[doc(hidden)]
    pub const fn validate(source: &str) -> Result<(), TemplateError<'_>> {
        let mut rest = without_byte_order_mark(source);
        let mut line = 0;
        let mut in_topic = false;
        let mut empty_topic = None;
        while let Some(next) = syntax::next_line(&mut rest) {
            line += 1;
            match next {
                Line::Comment => {}
                Line::Heading(_) if empty_topic.is_some() => break,
                Line::Heading(text) => {
                    if text.is_empty() {
                        return Err(TemplateError {
                            line,
                            cause: "a topic has no name",
                            text: "[]",
                        });
                    }
                    in_topic = true;
                    empty_topic = Some(TemplateError {
                        line,
                        cause: "a topic has no text",
                        text,
                    });
                }
                Line::Text(text) if text.is_empty() => {}
                Line::Text(text) => {
                    if !in_topic {
                        return Err(TemplateError {
                            line,
                            cause: "text before the first [topic]",
                            text,
                        });
                    }
                    if has_stray_brace(text) {
                        let cause = "a brace is neither doubled nor part of a {placeholder}";
                        return Err(TemplateError { line, cause, text });
                    }
                    empty_topic = None;
                }
            }
        }
        match empty_topic {
            Some(error) => Err(error),
            None => Ok(()),
        }
    }

    /// The catalog's name, by convention that of the component it speaks for.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// Every topic, in the order of the file. For the test that generates the manual's page.
    #[doc(hidden)]
    pub fn topics(&self) -> impl Iterator<Item = Topic> + use<> {
        let (catalog, mut rest) = (self.name, self.source);
        std::iter::from_fn(move || syntax::next_topic(&mut rest)).map(move |(name, body)| Topic {
            catalog,
            name,
            body,
        })
    }

    /// Finds a topic and checks that `values` are exactly its placeholders. For `message!`.
    #[doc(hidden)]
    pub const fn __checked(&self, name: &'static str, values: &[&str]) -> Topic {
        let mut found = None;
        let mut rest = self.source;
        while let Some((candidate, body)) = syntax::next_topic(&mut rest) {
            if same(candidate, name) && found.replace(body).is_some() {
                refuse(&["help catalog `", self.name, "` has [", name, "] twice"]);
            }
        }
        let Some(body) = found else {
            refuse(&["help catalog `", self.name, "` has no topic [", name, "]"]);
        };

        let mut placeholders = Placeholders::of(body);
        while let Some(placeholder) = placeholders.advance() {
            if !same(placeholder, HOST) && !contains(values, placeholder) {
                refuse(&[
                    "help topic [",
                    name,
                    "] needs a value for `",
                    placeholder,
                    "`",
                ]);
            }
        }
        let mut values = values;
        while let [value, later @ ..] = values {
            if same(value, HOST) {
                refuse(&[
                    "help topic [",
                    name,
                    "]: `host` is filled in, do not pass it",
                ]);
            }
            if contains(later, value) {
                refuse(&["help topic [", name, "] is given `", value, "` twice"]);
            }
            if !shows(body, value) {
                refuse(&["help topic [", name, "] has no placeholder `", value, "`"]);
            }
            values = later;
        }
        Topic {
            catalog: self.name,
            name,
            body,
        }
    }
}

/// One named template of a [`Catalog`].
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct Topic {
    catalog: &'static str,
    name: &'static str,
    body: &'static str,
}

#[doc(hidden)]
impl Topic {
    /// The name between the brackets.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The text with its placeholders in place, without comments or surrounding blank lines.
    pub fn template(&self) -> String {
        let mut rest = self.body;
        let lines: Vec<_> = std::iter::from_fn(|| syntax::next_line(&mut rest))
            .filter_map(|line| match line {
                Line::Text(text) => Some(text),
                Line::Heading(_) | Line::Comment => None,
            })
            .collect();
        lines.join("\n").trim_matches('\n').to_owned()
    }

    /// Fills in values that `Catalog::__checked` has approved. For `message!`.
    pub fn __render(&self, values: &[(&'static str, &dyn fmt::Display)]) -> Message {
        Message::render(self.catalog, self.name, &self.template(), values)
    }
}

/// Why a catalog's text is malformed.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TemplateError<'a> {
    line: usize,
    cause: &'static str,
    text: &'a str,
}

impl fmt::Display for TemplateError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "line {}: {}: {}",
            self.line,
            self.cause,
            crate::printable(self.text)
        )
    }
}

impl std::error::Error for TemplateError<'_> {}

const fn without_byte_order_mark(source: &str) -> &str {
    match source.as_bytes() {
        [0xef, 0xbb, 0xbf, ..] => source.split_at(3).1,
        _ => source,
    }
}

const fn has_stray_brace(mut line: &str) -> bool {
    while let Some(piece) = syntax::next_piece(&mut line) {
        if matches!(piece, Piece::StrayBrace) {
            return true;
        }
    }
    false
}

const fn shows(body: &str, value: &str) -> bool {
    let mut placeholders = Placeholders::of(body);
    while let Some(placeholder) = placeholders.advance() {
        if same(placeholder, value) {
            return true;
        }
    }
    false
}

const fn contains(mut names: &[&str], wanted: &str) -> bool {
    while let [name, rest @ ..] = names {
        if same(name, wanted) {
            return true;
        }
        names = rest;
    }
    false
}

/// Panics with `parts` joined, since a `const` panic can print one string and nothing else.
const fn refuse(mut parts: &[&str]) -> ! {
    let mut buffer = [0; 1024];
    let mut length = 0;
    while let [part, rest @ ..] = parts {
        let Some((room, _)) = buffer
            .split_at_mut(length)
            .1
            .split_at_mut_checked(part.len())
        else {
            break;
        };
        room.copy_from_slice(part.as_bytes());
        length += part.len();
        parts = rest;
    }
    match std::str::from_utf8(buffer.split_at(length).0) {
        Ok(text) => panic!("{}", text),
        Err(_) => unreachable!(),
    }
}
