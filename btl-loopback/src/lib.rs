//! The btl transport from a node to itself, and between the nodes of one process.
//!
//! It needs no socket, file or device, so it suits an embedder's unit tests: open several nodes,
//! on one thread or many, and they behave as they would on a cluster.

#![forbid(unsafe_code)]

mod doorbell;
mod hub;
mod module;
mod pipe;

use btl::transport::{Component, Context, Exclusivity, Module, OpenError};

/// The loopback transport, for `Node::builder().with(Loopback)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Loopback;

impl Component for Loopback {
    fn name(&self) -> &'static str {
        "loopback"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::PROCESS
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        let module = module::LoopbackModule::new(context.identity.clone());
        Ok(Box::new(
            module.map_err(|error| OpenError::Failed(error.into()))?,
        ))
    }
}
