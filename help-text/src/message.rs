//! A topic with its values filled in.

use std::fmt::{self, Write};

use crate::syntax::{self, Piece};

/// The placeholder that every message can use without passing it.
pub(crate) const HOST: &str = "host";

/// The most bytes of one value that a message repeats.
const MAX_VALUE: usize = 4096;

/// A rendered help message. `Display` gives it as the standard-error sink prints it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Message {
    catalog: &'static str,
    topic: &'static str,
    fields: Vec<(&'static str, String)>,
    text: String,
}

impl Message {
    pub(crate) fn render(
        catalog: &'static str,
        topic: &'static str,
        template: &str,
        values: &[(&'static str, &dyn fmt::Display)],
    ) -> Self {
        let host = printable(rustix::system::uname().nodename().to_string_lossy());
        let mut fields = vec![(HOST, host)];
        fields.extend(values.iter().map(|(name, value)| (*name, printable(value))));
        let mut message = Self {
            catalog,
            topic,
            fields,
            text: String::new(),
        };

        let mut rest = template;
        message.text = std::iter::from_fn(|| syntax::next_piece(&mut rest))
            .filter_map(|piece| match piece {
                Piece::Literal(text) => Some(text),
                Piece::Placeholder(name) => message.field(name),
                Piece::StrayBrace => None,
            })
            .collect();
        message
    }

    /// The name of the catalog it comes from.
    pub fn catalog(&self) -> &'static str {
        self.catalog
    }

    /// The name of its topic.
    pub fn topic(&self) -> &'static str {
        self.topic
    }

    /// The value of one placeholder, passed through [`printable`].
    pub fn field(&self, name: &str) -> Option<&str> {
        self.fields
            .iter()
            .find(|field| field.0 == name)
            .map(|field| field.1.as_str())
    }

    /// The topic's text with the values in place, and no final newline.
    pub fn text(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}] {}", self.catalog, self.topic)?;
        self.text.lines().try_for_each(|line| match line {
            "" => f.write_char('\n'),
            _ => write!(f, "\n  {line}"),
        })
    }
}

/// Makes untrusted text safe to put on one line of a terminal or a log.
///
/// Control characters, line separators and the marks that reorder text become escapes, and
/// whatever follows the first 4 KiB becomes `...`.
///
/// ```
/// assert_eq!(btl_help_text::printable("a\n\x1b[2J"), r"a\n\u{1b}[2J");
/// ```
pub fn printable(value: impl fmt::Display) -> String {
    let mut escaped = Escaped(String::new());
    if write!(escaped, "{value}").is_err() {
        escaped.0.push_str("...");
    }
    escaped.0
}

struct Escaped(String);

impl Write for Escaped {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for c in text.chars() {
            if self.0.len() >= MAX_VALUE {
                return Err(fmt::Error);
            }
            let moves_text = matches!(
                c,
                '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
            );
            if c.is_control() || moves_text {
                self.0.extend(c.escape_default());
            } else {
                self.0.push(c);
            }
        }
        Ok(())
    }
}
