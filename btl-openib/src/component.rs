//! The transport before it is opened.

use btl::params::{Declaration, Params};
use btl::transport::{Component, Context, Exclusivity, Finding, Module, OpenError};

use crate::control::Sockets;
use crate::module::OpenIbModule;
use crate::params::PARAMS;
use crate::verbs::real::Real;

/// The transport over InfiniBand and RoCE, named `openib`.
///
/// On a host without an RDMA device it is absent, and the node goes on with its other transports.
#[derive(Clone, Copy, Debug, Default)]
pub struct OpenIb;

impl Component for OpenIb {
    fn name(&self) -> &'static str {
        "openib"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::FABRIC
    }

    fn params(&self) -> &'static [&'static dyn Declaration] {
        &PARAMS
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        let control = || Ok(Box::new(Sockets::open(context)?) as _);
        Ok(Box::new(OpenIbModule::open(&Real, context, control)?))
    }

    fn diagnose(&self, params: &Params) -> Vec<Finding> {
        crate::diagnose::diagnose(&Real, params)
    }
}

/// [`OpenIb`] over any provider of verbs, such as the simulator.
#[cfg(feature = "sim")]
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct OpenIbOver<V> {
    /// The provider.
    pub verbs: V,
    /// What stands in for the control sockets, if anything.
    pub sim_sockets: Option<crate::control::SimSockets>,
}

#[cfg(feature = "sim")]
impl<V: crate::verbs::Verbs> Component for OpenIbOver<V> {
    fn name(&self) -> &'static str {
        OpenIb.name()
    }

    fn exclusivity(&self) -> Exclusivity {
        OpenIb.exclusivity()
    }

    fn params(&self) -> &'static [&'static dyn Declaration] {
        OpenIb.params()
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        let control = || match &self.sim_sockets {
            Some(sim_sockets) => sim_sockets.attach(context.identity.node()),
            None => Ok(Box::new(Sockets::open(context)?) as _),
        };
        Ok(Box::new(OpenIbModule::open(&self.verbs, context, control)?))
    }
}
