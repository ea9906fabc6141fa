//! Help templates that are checked when they are compiled and shown once.
//!
//! A [`Catalog`] is a text file of named topics, compiled into the binary. [`show!`] fills a
//! topic's placeholders and hands the result to a [`Help`], which drops repeats and passes the
//! rest to its sink.
//!
//! ```
//! use btl_help_text::{Catalog, Help, show};
//!
//! // Usually `include_str!("help.txt")`.
//! static HELP: Catalog = Catalog::new(
//!     "cache",
//!     "[too small]\nThe cache on {host} holds {size} entries. Raise cache.size.\n",
//! );
//!
//! let help = Help::default();
//! show!(help, HELP, "too small", size = 16);
//! show!(help, HELP, "too small", size = 16); // counted, not shown
//! assert_eq!(help.count(&HELP, "too small"), 2);
//! ```
//!
//! # Templates
//!
//! | Text | Meaning |
//! |---|---|
//! | a line `[name]` | starts the topic `name`, which runs to the next such line |
//! | a line that starts with `#` | a comment |
//! | `{name}` | a value: ASCII letters, digits and `_` |
//! | `{host}` | this host's name, filled in without being passed |
//! | `{{`, `}}` | a literal brace |
//!
//! A good topic says what happened, with which values, and what to do about it.
//!
//! # Mistakes do not compile
//!
//! A topic that the catalog lacks:
//!
//! ```compile_fail,E0080
//! # use btl_help_text::{Catalog, message};
//! static HELP: Catalog = Catalog::new("cache", "[full]\nAll {size} entries are in use.");
//! message!(HELP, "ful", size = 16);
//! ```
//!
//! A missing value:
//!
//! ```compile_fail,E0080
//! # use btl_help_text::{Catalog, message};
//! static HELP: Catalog = Catalog::new("cache", "[full]\nAll {size} entries are in use.");
//! message!(HELP, "full");
//! ```
//!
//! A value that the topic does not show:
//!
//! ```compile_fail,E0080
//! # use btl_help_text::{Catalog, message};
//! static HELP: Catalog = Catalog::new("cache", "[full]\nAll {size} entries are in use.");
//! message!(HELP, "full", size = 16, age = 3);
//! ```

mod catalog;
mod help;
mod message;
mod syntax;
#[cfg(test)]
mod tests;

pub use catalog::Catalog;
#[doc(hidden)]
pub use catalog::{TemplateError, Topic};
pub use help::Help;
pub use message::{Message, printable};

/// The topics in which a [`Help`] speaks about the messages it held back.
pub static HELP: Catalog = Catalog::new("help", include_str!("help.txt"));

/// Renders a topic into a [`Message`] without showing it.
///
/// Takes the path of a `static` [`Catalog`], the topic, and `name = value` (or just `name`) for
/// each placeholder. Values are anything that implements `Display`.
///
/// ```
/// # use btl_help_text::{Catalog, message};
/// static HELP: Catalog = Catalog::new("cache", "[full]\nAll {size} entries are in use.");
/// assert_eq!(message!(HELP, "full", size = 16).text(), "All 16 entries are in use.");
/// ```
#[macro_export]
macro_rules! message {
    ($catalog:path, $topic:expr $(, $name:ident $(= $value:expr)?)* $(,)?) => {{
        // An item, unlike an inline `const`, is evaluated by `cargo check` and in unused generics.
        const CHECKED_TOPIC: $crate::Topic = $catalog.__checked($topic, &[$(stringify!($name)),*]);
        CHECKED_TOPIC.__render(&[$((
            stringify!($name),
            &$crate::__value!($name $(= $value)?) as &dyn ::core::fmt::Display,
        )),*])
    }};
}

/// Shows a topic through a [`Help`]: `show!(help, CATALOG, "topic", name = value, ...)`.
///
/// The arguments after the first are those of [`message!`].
#[macro_export]
macro_rules! show {
    ($help:expr, $($message:tt)+) => {
        $crate::Help::show(&$help, &$crate::message!($($message)+))
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __value {
    ($name:ident) => {
        &$name
    };
    ($name:ident = $value:expr) => {
        &$value
    };
}
