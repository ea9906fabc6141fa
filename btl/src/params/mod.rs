//! Parameters: declared once, set from a file, the environment or code, and checked up front.
//!
//! ```
//! use btl::params::{Declaration, Origin, Param, Settings};
//!
//! static BUFFER: Param<usize> =
//!     Param::size("pigeon.buffer", "4k", 64..=1 << 20, "The most one bird carries.");
//! static PARAMS: &[&dyn Declaration] = &[&BUFFER];
//!
//! let params = Settings::new().set("pigeon.buffer", "64 KiB").resolve(PARAMS)?;
//! assert_eq!(params.get(&BUFFER), 65536);
//! assert_eq!(params.origin(&BUFFER), Origin::Code);
//! # Ok::<(), btl::params::ParamError>(())
//! ```
//!
//! # Where values come from
//!
//! In rising precedence:
//!
//! 1. the declared default;
//! 2. the TOML file that `BTL_CONFIG` names, then each [`Settings::file`];
//! 3. the environment: `BTL_PIGEON_BUFFER` for `pigeon.buffer`, and `BTL_X` for the node's own
//!    `btl.x`;
//! 4. [`Settings::set`].
//!
//! Names ignore letter case, `-` stands for `_`, and a name without a section is in `btl`.
//!
//! # Unknown names
//!
//! A site's file or environment serves many programs, so there a setting for a section that this
//! program lacks is skipped, and listed by [`Params::ignored`]. It is an error if its section
//! exists, if it is a slip of the keyboard away from a known name, or if code set it.

mod declaration;
pub(crate) mod equivalents;
mod error;
mod file;
mod names;
mod origin;
mod resolved;
mod settings;
#[cfg(test)]
mod tests;
mod value;

pub use declaration::{Declaration, Param};
pub use error::{FileError, ParamError, ValueError};
pub use origin::Origin;
pub use resolved::{Entry, Params};
pub use settings::Settings;
pub use value::{Kind, parse_size};
