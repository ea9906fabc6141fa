//! Finding one rail's path with rdma_cm.
//!
//! The node with the higher id listens, and names its port over the control channel. The other
//! sends a request. Both then read the path off their identifiers, which are dropped once the
//! connection is up: rdma_cm never touches a queue pair.

mod caller;

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use btl::transport::Cause;
use btl::transport::connect::Backoff;

use self::caller::{Caller, Step};
use crate::error::{CmFailure, Failure};
use crate::verbs::{self, CmEventKind, CmOffer, CmRoute, CmToken, QpNumber, Verbs};

/// Whose identifier an event concerns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ResolverId {
    pub(crate) slot: usize,
    pub(crate) rail: usize,
}

impl ResolverId {
    fn token(self) -> CmToken {
        CmToken(self.slot << 4 | self.rail)
    }

    pub(crate) fn of(token: CmToken) -> Self {
        Self {
            slot: token.0 >> 4,
            rail: token.0 & 15,
        }
    }
}

/// What both roles need to know.
#[derive(Clone, Copy)]
pub(crate) struct ResolverConfig {
    pub(crate) owner: ResolverId,
    pub(crate) local: IpAddr,
    pub(crate) qp: QpNumber,
    /// The listener's nonce, which the request must carry.
    pub(crate) nonce: u128,
}

/// What a [`Resolver`] reacts to.
pub(crate) enum Input<V: Verbs> {
    Event(CmEventKind<V::CmId>),
    Echo,
    Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Output {
    pub(crate) probe_peer: bool,
    pub(crate) retried: bool,
}

pub(crate) struct Resolver<V: Verbs> {
    id: Option<V::CmId>,
    role: Role<V>,
    config: ResolverConfig,
    remote: SocketAddr,
    pub(crate) route: Option<CmRoute>,
}

enum Role<V: Verbs> {
    Listener { _id: V::CmId },
    Caller(Caller),
}

impl<V: Verbs> Resolver<V> {
    pub(crate) fn listen(
        verbs: &V,
        channel: &V::CmChannel,
        config: ResolverConfig,
    ) -> Result<(Self, SocketAddr), Cause> {
        let id = verbs.cm_create_id(channel, config.owner.token())?;
        let address = verbs.cm_listen(&id, SocketAddr::new(config.local, 0), 16)?;
        Ok((
            Self::new(Role::Listener { _id: id }, config, address),
            address,
        ))
    }

    /// The first attempt starts with the first [`Input::Time`].
    pub(crate) fn call(
        config: ResolverConfig,
        remote: SocketAddr,
        backoff: Backoff,
        now: Instant,
    ) -> Self {
        Self::new(Role::Caller(Caller::new(backoff, now)), config, remote)
    }

    fn new(role: Role<V>, config: ResolverConfig, remote: SocketAddr) -> Self {
        Self {
            id: None,
            role,
            config,
            remote,
            route: None,
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        match &self.role {
            Role::Caller(caller) => caller.deadline(),
            Role::Listener { .. } => None,
        }
    }

    pub(crate) fn handle(
        &mut self,
        verbs: &V,
        channel: &V::CmChannel,
        input: Input<V>,
        now: Instant,
    ) -> Result<Output, Cause> {
        let Role::Caller(caller) = &mut self.role else {
            if let Input::Event(event) = input {
                self.on_listener_event(verbs, event)?;
            }
            return Ok(Output::default());
        };
        let step = match input {
            Input::Event(event) => caller.on_event(&event, now),
            Input::Echo => caller.on_echo(now),
            Input::Time => caller.on_time(now),
        };
        let output = Output {
            probe_peer: step == Step::ProbePeer,
            retried: step == Step::ResolveAddress && caller.backoff.attempts() > 0,
        };
        // The kernel's timeout is shorter than the phase's, so that its error comes first.
        let phase_timeout = caller.phase_timeout() * 3 / 4;
        let failure = match (step, self.carry_out(verbs, channel, step, phase_timeout)) {
            (Step::GiveUp(failure), _) => failure,
            (_, Ok(())) => return Ok(output),
            (_, Err(error)) => CmFailure::Call(error),
        };
        self.id = None;
        if let (CmFailure::Call(_), Role::Caller(caller)) = (failure, &mut self.role)
            && caller.on_failure(failure, now) == Step::Release
        {
            return Ok(output);
        }
        Err(self.failure(failure))
    }

    fn carry_out(
        &mut self,
        verbs: &V,
        channel: &V::CmChannel,
        step: Step,
        phase_timeout: std::time::Duration,
    ) -> verbs::Result<()> {
        match (step, &self.id) {
            (Step::ResolveAddress, _) => {
                let id = verbs.cm_create_id(channel, self.config.owner.token())?;
                let source = SocketAddr::new(self.config.local, 0);
                verbs.cm_resolve_address(
                    self.id.insert(id),
                    Some(source),
                    self.remote,
                    phase_timeout,
                )?;
            }
            (Step::ResolveRoute, Some(id)) => verbs.cm_resolve_route(id, phase_timeout)?,
            (Step::Request, Some(id)) => {
                let (qp, data) = (self.config.qp, &self.config.nonce.to_le_bytes());
                verbs.cm_connect(id, &CmOffer { qp, data })?;
            }
            (Step::Establish, Some(id)) => {
                let route = verbs.cm_route(id)?;
                verbs.cm_establish(id)?;
                self.route = Some(route);
            }
            (Step::Release, _) => self.id = None,
            _ => {}
        }
        Ok(())
    }

    /// The listener's part. It has no deadline: the caller retries, or closes the control channel.
    fn on_listener_event(&mut self, verbs: &V, event: CmEventKind<V::CmId>) -> Result<(), Cause> {
        match event {
            CmEventKind::DeviceRemoval => return Err(self.failure(CmFailure::DeviceRemoval)),
            // Dropping a stranger's identifier rejects it.
            CmEventKind::ConnectRequest { id, data }
                if data.starts_with(&self.config.nonce.to_le_bytes()) =>
            {
                self.id = None;
                let (qp, data) = (self.config.qp, &[]);
                let accept = |route| verbs.cm_accept(&id, &CmOffer { qp, data }).map(|()| route);
                match verbs.cm_route(&id).and_then(accept) {
                    Ok(route) => (self.id, self.route) = (Some(id), Some(route)),
                    Err(error) => tracing::debug!(%error, "an rdma_cm request had lapsed"),
                }
            }
            CmEventKind::Rejected { .. }
            | CmEventKind::Unreachable { .. }
            | CmEventKind::ConnectError { .. }
            | CmEventKind::Disconnected => self.id = None,
            _ => {}
        }
        Ok(())
    }

    fn failure(&self, last: CmFailure) -> Cause {
        let attempts = match &self.role {
            Role::Caller(caller) => caller.backoff.attempts().max(1),
            Role::Listener { .. } => 1,
        };
        let (local, remote) = (self.config.local, self.remote);
        Failure::RdmaCm {
            local,
            remote,
            attempts,
            last,
        }
        .into()
    }
}
