//! The btl transport over TCP. It reaches any peer that an IPv4 or IPv6 network leads to.
//!
//! Hand [`Tcp`] to the node's builder. Its traffic is not encrypted.

mod alignment;
mod black_hole;
mod bulk;
mod connection;
mod diagnose;
mod endpoint;
mod error;
#[cfg(fuzzing)]
pub mod fuzz;
mod inbox;
mod liveness;
mod module;
mod outbox;
mod poller;
mod record;
mod selection;
mod settings;
mod socket;
mod stall;
mod stripe;
#[cfg(any(test, fuzzing))]
mod test_sink;
#[cfg(test)]
mod tests;
mod traffic;
mod zero_copy;

use btl::help::Catalog;
use btl::params::{Declaration, Params};
use btl::transport::{Component, Context, Exclusivity, Finding, Module, OpenError};

use error::{TcpError, Violation};

/// The transport's help topics.
pub static HELP: Catalog = Catalog::new("tcp", include_str!("help.txt"));

/// The TCP transport, named `tcp`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tcp;

impl Component for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::NETWORK
    }

    fn params(&self) -> &'static [&'static dyn Declaration] {
        settings::PARAMS
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        match module::TcpModule::open(context) {
            Ok(module) => Ok(Box::new(module)),
            Err(error) => Err(OpenError::Failed(error.into())),
        }
    }

    fn diagnose(&self, params: &Params) -> Vec<Finding> {
        diagnose::check(params)
    }
}
