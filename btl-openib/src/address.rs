//! What a peer needs in order to reach this module.

use btl::help::printable;
use bytes::{Buf, BufMut, TryGetError};

use crate::error::Failure;
use crate::method::Methods;
use crate::ports::{PortAddress, read_ports, write_ports};

/// Covers the address, the control messages, packets and tickets.
const VERSION: u8 = 3;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Address {
    pub(crate) methods: Methods,
    /// `openib.receive_queues`.
    pub(crate) queues: String,
    pub(crate) ports: Vec<PortAddress>,
    pub(crate) control: Vec<u8>,
}

impl Address {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut out = vec![VERSION, self.methods.0];
        out.put_u16_le(self.queues.len() as u16);
        out.put_slice(self.queues.as_bytes());
        write_ports(&self.ports, &mut out);
        out.put_slice(&self.control);
        out
    }

    pub(crate) fn read(bytes: &[u8]) -> Result<Self, btl::transport::Cause> {
        let mut from = bytes;
        let theirs = from.try_get_u8().map_err(Failure::Address)?;
        if theirs != VERSION {
            let ours = VERSION;
            return Err(Failure::Version { ours, theirs }.into());
        }
        let (methods, queues) = Self::read_head(&mut from).map_err(Failure::Address)?;
        Ok(Self {
            methods,
            queues,
            ports: read_ports(&mut from)?,
            control: from.to_vec(),
        })
    }

    fn read_head(from: &mut &[u8]) -> Result<(Methods, String), TryGetError> {
        let (methods, len) = (Methods(from.try_get_u8()?), from.try_get_u16_le()?);
        let mut queues = vec![0; len.into()];
        from.try_copy_to_slice(&mut queues)?;
        Ok((methods, printable(String::from_utf8_lossy(&queues))))
    }

    pub(crate) fn classes(&self) -> usize {
        self.queues.split(':').count()
    }
}
