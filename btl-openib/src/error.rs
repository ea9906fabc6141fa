//! Why a peer cannot be reached, or is lost.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use btl::transport::Cause;
use btl::transport::connect::ConnectError;
use bytes::TryGetError;
use rustix::process::{Resource, getrlimit};

use crate::method::Methods;
use crate::ports::PATH_SETTINGS;
use crate::verbs::{self, Call, Status};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("a node does not use the fabric to reach itself; add the loopback transport")]
    OwnNode,
    #[error("the peer's openib address is truncated")]
    Address(#[from] TryGetError),
    #[error(
        "the peer speaks version {theirs} of openib and this node version {ours}; use one build of btl"
    )]
    Version { ours: u8, theirs: u8 },
    #[error(
        "openib.receive_queues must have as many classes at both ends, but is \"{ours}\" here and \
         \"{theirs}\" at the peer"
    )]
    UnlikeQueues { ours: String, theirs: String },
    #[error(
        "no connection method suits both ends: this node has \"{ours}\" and the peer \"{theirs}\"; \
         see openib.cpc_include (rdmacm needs an IP address on each port)"
    )]
    NoCommonMethod { ours: Methods, theirs: Methods },
    #[error("openib.cpc_include and openib.cpc_exclude leave no connection method")]
    NoMethod,
    #[error("rdmacm needs an IP address on {rail}; give it one, or set openib.cpc_include=socket")]
    NoIpAddress { rail: String },
    #[error(
        "rdma_cm is not available: {0}; load the module rdma_ucm, or set openib.cpc_include=socket"
    )]
    NoRdmaCm(verbs::Error),
    #[error(
        "the largest class that both ends have holds {max_frame} bytes, and 256 are needed; raise \
         the last size in openib.receive_queues"
    )]
    FramesTooSmall { max_frame: usize },
    #[error("{len} bytes for {purpose} could not be mapped: {source}")]
    Allocation {
        len: usize,
        purpose: &'static str,
        source: io::Error,
    },
    #[error(
        "{len} more bytes for {purpose} could not be registered with {device} ({source}): the \
         locked-memory limit is {limit} bytes; raise it with \"ulimit -l unlimited\", with memlock \
         in /etc/security/limits.conf, or with LimitMEMLOCK=infinity for a service"
    )]
    LockedMemory {
        device: String,
        purpose: &'static str,
        len: usize,
        limit: u64,
        source: verbs::Error,
    },
    #[error("{len} bytes for {purpose} could not be registered with {device}: {source}")]
    Registration {
        device: String,
        purpose: &'static str,
        len: usize,
        source: verbs::Error,
    },
    #[error(
        "{device} would not create a queue pair ({source}); it allows {max_qp} for all processes, \
         and fewer classes in openib.receive_queues need fewer"
    )]
    QueuePair {
        device: String,
        max_qp: u32,
        source: verbs::Error,
    },
    #[error("the completion queues of {device} have no room for another connection")]
    NoShare { device: String },
    #[error("no send buffer is free")]
    NoSendBuffer,
    #[error(
        "rdma_cm did not connect {local} to {remote} in {attempts} attempt(s); the last ended with \
         \"{last}\"; check that the two addresses reach each other, raise btl.connect_attempts and \
         btl.connect_timeout, or set openib.cpc_include=socket"
    )]
    RdmaCm {
        local: IpAddr,
        remote: SocketAddr,
        attempts: u32,
        last: CmFailure,
    },
    #[error(
        "rdma_cm routes through {found}, not through {rail}; put each port in an IP subnet of its \
         own, or set openib.cpc_include=socket"
    )]
    OtherRoute { rail: String, found: String },
    #[error("the peer gave up the connection: {0}")]
    PeerGaveUp(String),
    #[error("the peer has closed the connection or died")]
    HungUp,
    #[error("the peer's host no longer answers on the control socket: {0}")]
    ControlSocket(io::Error),
    #[error("nothing sent was acknowledged within btl.peer_timeout ({0:?}); check the link")]
    Silent(Duration),
    #[error("nothing sent was acknowledged for {0:?}")]
    SpareSilent(Duration),
    #[error("a first RDMA write was not acknowledged within {0:?}; check the link")]
    NotValidated(Duration),
    #[error("{0}; a firewall must pass RoCE's UDP port 4791 in both directions")]
    MaybeFirewalled(Cause),
    #[error(
        "short messages pass and long ones do not: no long packet has been acknowledged. Unless \
         the link was cut just then, the cause is the MTU, which allows RoCE packets of {mtu} bytes \
         here and less at some switch on the way; `btl-harness doctor` finds the largest size that passes"
    )]
    LongPacketsLost { mtu: u32 },
    #[error(
        "the port has lost the address that the connection was made from; once it is back, add the \
         peer again on both sides"
    )]
    AddressLost,
    #[error("the peer could not use it")]
    PeerLostRail,
    #[error("a request failed: {0}{remedy}", remedy = remedy(*.0))]
    Completion(Status),
    #[error("through {path}: {cause}; {PATH_SETTINGS}")]
    Path { path: String, cause: Cause },
    #[error("{device} reported {what}")]
    Device { device: String, what: &'static str },
}

/// A failure of one rail, which the peer may outlive.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct RailFailure {
    /// The rail's place among those that reach the peer.
    pub(crate) position: usize,
    pub(crate) cause: Cause,
}

impl RailFailure {
    pub(crate) fn at(position: usize, cause: impl Into<Cause>) -> Cause {
        let cause = cause.into();
        Self { position, cause }.into()
    }
}

/// For a failure of `Epoll::new`.
pub(crate) fn cannot_create_epoll(error: io::Error) -> ConnectError {
    ConnectError::system("create an epoll descriptor", error)
}

/// For a failure of `Epoll::add`.
pub(crate) fn cannot_watch(error: io::Error) -> ConnectError {
    ConnectError::system("watch a descriptor", error)
}

fn remedy(status: Status) -> &'static str {
    match status {
        Status::RetryExceeded => {
            "; if the peer lives, check the link, or raise openib.ib_timeout on a congested fabric"
        }
        Status::RnrRetryExceeded => "; with openib.ib_rnr_retry=7 a busy peer is waited for",
        _ => "",
    }
}

impl Failure {
    /// Whether packets went out and nothing came back.
    pub(crate) fn is_silence(&self) -> bool {
        matches!(
            self,
            Self::Silent(_)
                | Self::SpareSilent(_)
                | Self::NotValidated(_)
                | Self::Completion(Status::RetryExceeded)
                | Self::RdmaCm {
                    last: CmFailure::Silence | CmFailure::Unreachable,
                    ..
                }
        )
    }

    pub(crate) fn registration(
        device: &str,
        purpose: &'static str,
        len: usize,
        source: verbs::Error,
    ) -> Self {
        let device = device.to_owned();
        match (source.errno(), getrlimit(Resource::Memlock).current) {
            // A limit of 0 gives EPERM.
            (libc::ENOMEM | libc::EPERM, Some(limit)) => Self::LockedMemory {
                device,
                purpose,
                len,
                limit,
                source,
            },
            _ => Self::Registration {
                device,
                purpose,
                len,
                source,
            },
        }
    }
}

/// Why one attempt of rdma_cm failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum CmFailure {
    #[error("address error: {}", io::Error::from_raw_os_error(*.0))]
    Address(i32),
    #[error("route error: {}", io::Error::from_raw_os_error(*.0))]
    Route(i32),
    #[error("connect error: {}", io::Error::from_raw_os_error(*.0))]
    Connect(i32),
    #[error("unreachable")]
    Unreachable,
    #[error("rejected: nothing listens there")]
    NoListener,
    #[error("rejected by the peer")]
    Rejected,
    #[error("rejected with reason {0}")]
    RejectedWith(i32),
    #[error("disconnected")]
    Disconnected,
    #[error("no answer")]
    Silence,
    #[error("the device was removed")]
    DeviceRemoval,
    #[error("an event came out of turn")]
    OutOfTurn,
    #[error(transparent)]
    Call(verbs::Error),
}

impl CmFailure {
    /// True for refusals, timeouts, resets and the errors of a network that is still coming up.
    pub(crate) fn is_worth_a_retry(self) -> bool {
        match self {
            Self::Address(errno) | Self::Route(errno) => matches!(
                errno,
                libc::ETIMEDOUT
                    | libc::ENETUNREACH
                    | libc::EHOSTUNREACH
                    | libc::ENETDOWN
                    | libc::EADDRNOTAVAIL
            ),
            // A request that was rejected or has lapsed has no route, and cannot be established.
            Self::Call(error) => matches!(error.call(), Call::CmInitQpAttr | Call::CmEstablish),
            Self::DeviceRemoval | Self::OutOfTurn => false,
            _ => true,
        }
    }
}
