//! What the two ends say over the control channel. The version is in their addresses.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use btl::help::printable;
use bytes::{Buf, BufMut};

use crate::control::MAX_MESSAGE;
use crate::protocol::ring::MAX_SLOTS;
use crate::protocol::{RailSet, Violation};
use crate::verbs::{Gid, Psn, QpNumber, Remote, RemoteKey};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    /// One with fewer rails than the last starts the set-up again.
    Hello(Hello),
    /// The sender's queue pairs on these rails can receive.
    Ready(RailSet),
    /// Asks for an `Echo`, which shows that the peer is not busy elsewhere.
    Probe,
    Echo,
    /// The sender gives up, for this reason.
    Abort(String),
    /// Why the sender has ended a connection that it had reported. Its node may call again.
    Broke(String),
    /// The sender has destroyed its queue pair on the spare rail at this position.
    RailLost(u8),
}

/// One end's queue pairs and limits.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    /// What a packet for a shared queue must carry as immediate data.
    pub(crate) slot: u32,
    /// The positions of the entries of `rails`.
    pub(crate) positions: RailSet,
    pub(crate) psn: Psn,
    /// The number that the peer is to give its first packet.
    pub(crate) first_sequence: u32,
    /// What an rdma_cm request must present.
    pub(crate) nonce: u128,
    pub(crate) ring_memory: Remote,
    pub(crate) ring_slots: u32,
    pub(crate) atomics: bool,
    pub(crate) class_qps: Vec<ClassOffer>,
    pub(crate) rails: Vec<RailOffer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ClassOffer {
    pub(crate) qp: QpNumber,
    pub(crate) max_packet: u32,
    pub(crate) shared: bool,
    pub(crate) credits: u32,
    pub(crate) reserve: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailOffer {
    pub(crate) qp: QpNumber,
    pub(crate) max_message: u32,
    pub(crate) megabits: u32,
    pub(crate) reads_in: u8,
    /// On a spare rail, the byte to read after a write.
    pub(crate) flush: Remote,
    /// Where this end awaits an rdma_cm request.
    pub(crate) listener: Option<SocketAddr>,
}

impl Message {
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let with_reason = |kind, why: &str| {
            [kind]
                .into_iter()
                .chain(why.bytes())
                .take(MAX_MESSAGE)
                .collect()
        };
        match self {
            Self::Hello(hello) => hello.write(vec![0]),
            Self::Ready(positions) => vec![1, positions.0],
            Self::Probe => vec![2],
            Self::Echo => vec![3],
            Self::Abort(why) => with_reason(4, why),
            Self::Broke(why) => with_reason(6, why),
            Self::RailLost(position) => vec![5, *position],
        }
    }

    pub(crate) fn read(bytes: &[u8]) -> Result<Self, Violation> {
        let mut from = bytes;
        Ok(match from.try_get_u8()? {
            0 => Self::Hello(Hello::read(&mut from)?),
            1 => Self::Ready(RailSet(from.try_get_u8()?)),
            2 => Self::Probe,
            3 => Self::Echo,
            4 => Self::Abort(printable(String::from_utf8_lossy(from))),
            6 => Self::Broke(printable(String::from_utf8_lossy(from))),
            5 => Self::RailLost(from.try_get_u8()?),
            _ => return Err(Violation::Field("message kind")),
        })
    }
}

impl Hello {
    fn write(&self, mut out: Vec<u8>) -> Vec<u8> {
        out.put_u32_le(self.slot);
        out.put_u8(self.positions.0);
        out.put_u32_le(self.psn.0);
        out.put_u32_le(self.first_sequence);
        out.put_u128_le(self.nonce);
        write_remote(self.ring_memory, &mut out);
        out.put_u32_le(self.ring_slots);
        out.put_u8(self.atomics.into());
        out.put_u8(self.class_qps.len() as u8);
        for class_qp in &self.class_qps {
            out.put_u32_le(class_qp.qp.0);
            out.put_u32_le(class_qp.max_packet);
            out.put_u8(class_qp.shared.into());
            out.put_u32_le(class_qp.credits);
            out.put_u32_le(class_qp.reserve);
        }
        out.put_u8(self.rails.len() as u8);
        for rail in &self.rails {
            out.put_u32_le(rail.qp.0);
            out.put_u32_le(rail.max_message);
            out.put_u32_le(rail.megabits);
            out.put_u8(rail.reads_in);
            write_remote(rail.flush, &mut out);
            let nowhere = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);
            let listener = rail.listener.unwrap_or(nowhere);
            out.put_slice(&Gid::from(listener.ip()).0);
            out.put_u16_le(listener.port());
        }
        out
    }

    fn read(from: &mut &[u8]) -> Result<Self, Violation> {
        let hello = Self {
            slot: from.try_get_u32_le()?,
            positions: RailSet(from.try_get_u8()?),
            psn: Psn(from.try_get_u32_le()? & 0xff_ffff),
            first_sequence: from.try_get_u32_le()?,
            nonce: from.try_get_u128_le()?,
            ring_memory: read_remote(from)?,
            ring_slots: from.try_get_u32_le()?,
            atomics: from.try_get_u8()? != 0,
            class_qps: (0..from.try_get_u8()?)
                .map(|_| ClassOffer::read(from))
                .collect::<Result<_, _>>()?,
            rails: (0..from.try_get_u8()?)
                .map(|_| RailOffer::read(from))
                .collect::<Result<_, _>>()?,
        };
        if hello.ring_slots > MAX_SLOTS {
            return Err(Violation::Field("ring size"));
        }
        Ok(hello)
    }
}

fn write_remote(remote: Remote, out: &mut Vec<u8>) {
    out.put_u64_le(remote.address);
    out.put_u32_le(remote.key.0);
}

fn read_remote(from: &mut &[u8]) -> Result<Remote, Violation> {
    Ok(Remote {
        address: from.try_get_u64_le()?,
        key: RemoteKey(from.try_get_u32_le()?),
    })
}

impl ClassOffer {
    fn read(from: &mut &[u8]) -> Result<Self, Violation> {
        let class_qp = Self {
            qp: QpNumber(from.try_get_u32_le()?),
            max_packet: from.try_get_u32_le()?,
            shared: from.try_get_u8()? != 0,
            credits: from.try_get_u32_le()?,
            reserve: from.try_get_u32_le()?,
        };
        if class_qp.credits == 0 || class_qp.reserve == 0 {
            return Err(Violation::Field("window"));
        }
        Ok(class_qp)
    }
}

impl RailOffer {
    fn read(from: &mut &[u8]) -> Result<Self, Violation> {
        Ok(Self {
            qp: QpNumber(from.try_get_u32_le()?),
            max_message: from.try_get_u32_le()?,
            megabits: from.try_get_u32_le()?,
            reads_in: from.try_get_u8()?,
            flush: read_remote(from)?,
            listener: Some(SocketAddr::new(
                Gid(from.try_get_u128_le()?.to_le_bytes()).ip(),
                from.try_get_u16_le()?,
            ))
            .filter(|address| address.port() != 0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_is_read_only_whole() {
        let class_qp = ClassOffer {
            qp: QpNumber(1),
            max_packet: 2,
            shared: true,
            credits: 3,
            reserve: 4,
        };
        let rail = |listener| RailOffer {
            qp: QpNumber(5),
            max_message: 6,
            megabits: 7,
            reads_in: 8,
            flush: Remote::default(),
            listener,
        };
        let hello = Message::Hello(Hello {
            slot: 9,
            positions: RailSet(5),
            psn: Psn(10),
            first_sequence: 13,
            nonce: u128::MAX - 1,
            ring_memory: Remote::default(),
            ring_slots: 11,
            atomics: true,
            class_qps: vec![class_qp; 8],
            rails: vec![rail(None), rail("127.0.0.2:12".parse().ok())],
        });
        let bytes = hello.to_bytes();
        assert_eq!(Message::read(&bytes), Ok(hello));
        assert!((0..bytes.len()).all(|len| Message::read(&bytes[..len]).is_err()));
    }

    #[test]
    fn a_reason_is_bounded_and_printable() {
        let bytes = Message::Abort("\x1b[2J".repeat(1000)).to_bytes();
        assert_eq!(bytes.len(), MAX_MESSAGE);
        assert!(matches!(Message::read(&bytes), Ok(Message::Abort(why)) if !why.contains('\x1b')));
    }
}
