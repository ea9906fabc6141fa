//! One way to make connections, for every transport that starts from a socket.
//!
//! A [`Connector`] listens, dials, retries and turns strangers away. For each peer it yields one
//! [`Outcome`]: a single socket, whichever side called, or the reason why there will be none.
//!
//! # The handshake
//!
//! 1. The caller *greets*. By challenge and response, each end then proves that it holds the secret
//!    from the listener's address, and the caller says who it is.
//! 2. The listener asks its node ([`Sink::admit`](super::Sink::admit)) and *answers*.
//! 3. The caller *confirms* one welcome. Until then either side may drop the socket without harm,
//!    which is what makes it safe to race addresses and to give up on an attempt.
//!
//! When both nodes call at once, the one with the lower id hangs up as it welcomes the other.
//!
//! A service's client proves a secret that is its own, and is never called back.
//!
//! The secret is never sent. Traffic is not encrypted.

mod advertise;
mod candidates;
mod closing;
mod connector;
mod dial;
mod error;
mod evidence;
#[cfg(fuzzing)]
pub mod fuzz;
mod handshake;
mod host_port;
mod interfaces;
mod lane;
mod listing;
mod offer;
mod pattern;
mod retry;
mod settings;
mod socket;
mod strangers;

pub use super::socket_sizes::SocketSizes;
pub use crate::process::{Exhausted, raise_file_limit, without_sigpipe};
pub use closing::drop_after_close;
pub use connector::{Connector, Outcome};
pub use error::ConnectError;
pub(crate) use error::{ConnectErrorKind, Setback};
use error::{RouteFailure, Trouble};
pub(crate) use evidence::note_working_address;
pub(crate) use host_port::{HostPort, NotHostPort};
pub use interfaces::{Interface, Interfaces};
pub(crate) use interfaces::{LOOPBACK, lacks_loopback};
pub use lane::Lane;
pub use retry::{Backoff, RetryPolicy};
pub use settings::PEER_TIMEOUT;
pub(crate) use settings::{BACKLOG, PARAMS};
pub(crate) use socket::{accept, check_not_own_echo, dial_tcp, errno_of, listen_at, local_address};
pub use socket::{is_own_user, peer_pid};
pub(crate) use socket::{receive, send, tune, unix_pair};
pub(crate) use strangers::{ACCEPTS_PER_SERVICE, Stranger, Strangers};

use crate::help::Catalog;

/// The help topics of connection set-up.
pub static HELP: Catalog = Catalog::new("connect", include_str!("help.txt"));
