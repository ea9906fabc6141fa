//! What a failed verbs call reports.

use std::{fmt, io};

/// The result of a verbs call.
pub type Result<T> = std::result::Result<T, Error>;

/// The result of posting a chain of work requests.
pub type PostResult = std::result::Result<(), PostError>;

macro_rules! calls {
    ($($variant:ident => $name:literal,)*) => {
        /// A call into libibverbs or librdmacm that can fail.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Call {
            $(#[doc = concat!("`", $name, "`")] $variant,)*
        }

        impl Call {
            /// The name of the C function.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

calls! {
    GetDeviceList => "ibv_get_device_list",
    OpenDevice => "ibv_open_device",
    QueryDevice => "ibv_query_device",
    QueryPort => "ibv_query_port",
    QueryGid => "ibv_query_gid",
    QueryPkey => "ibv_query_pkey",
    GetAsyncEvent => "ibv_get_async_event",
    AllocPd => "ibv_alloc_pd",
    RegMr => "ibv_reg_mr",
    CreateChannel => "ibv_create_comp_channel",
    GetCqEvent => "ibv_get_cq_event",
    CreateCq => "ibv_create_cq",
    ResizeCq => "ibv_resize_cq",
    ArmCq => "ibv_req_notify_cq",
    PollCq => "ibv_poll_cq",
    CreateSrq => "ibv_create_srq",
    ModifySrq => "ibv_modify_srq",
    PostSrqRecv => "ibv_post_srq_recv",
    CreateQp => "ibv_create_qp",
    ModifyQp => "ibv_modify_qp",
    PostSend => "ibv_post_send",
    PostRecv => "ibv_post_recv",
    CmCreateChannel => "rdma_create_event_channel",
    CmGetEvent => "rdma_get_cm_event",
    CmCreateId => "rdma_create_id",
    CmBind => "rdma_bind_addr",
    CmListen => "rdma_listen",
    CmResolveAddress => "rdma_resolve_addr",
    CmResolveRoute => "rdma_resolve_route",
    CmConnect => "rdma_connect",
    CmInitQpAttr => "rdma_init_qp_attr",
    CmAccept => "rdma_accept",
    CmEstablish => "rdma_establish",
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A verbs call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {}", io::Error::from_raw_os_error(self.errno()))]
pub struct Error {
    call: Call,
    code: i32,
}

impl Error {
    /// An error from `code`, an errno of either sign: providers disagree about it.
    pub const fn new(call: Call, code: i32) -> Self {
        Self { call, code }
    }

    /// The call that failed.
    pub fn call(&self) -> Call {
        self.call
    }

    /// The errno, always positive.
    pub fn errno(&self) -> i32 {
        self.code.saturating_abs()
    }

    /// The code as the provider gave it.
    pub fn code(&self) -> i32 {
        self.code
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}

/// A chain of work requests was posted only in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error}, after {posted} requests")]
pub struct PostError {
    /// How many requests, from the front, the device took. They complete as usual.
    pub posted: usize,
    /// Why it refused the next one.
    pub error: Error,
}
