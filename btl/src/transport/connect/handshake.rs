//! The three messages of a handshake, as they travel.

use bytes::BufMut;

use super::Lane;
use crate::transport::wire::Reader;
use crate::transport::{NodeId, Refusal, Round};

/// The last byte of each is the version of the handshake.
const GREETING_MAGIC: [u8; 5] = *b"btl?\x01";
const ANSWER_MAGIC: [u8; 5] = *b"btl!\x01";

/// The whole of the third message.
pub(super) const CONFIRMATION: u8 = b'.';

/// The bytes so far cannot be the start of the expected message.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Junk;

/// What follows `magic`, once all `len` bytes are there.
fn body<'a>(bytes: &'a [u8], magic: &[u8], len: usize) -> Result<Option<Reader<'a>>, Junk> {
    if bytes.iter().zip(magic).any(|(got, due)| got != due) {
        return Err(Junk);
    }
    Ok(bytes.get(magic.len()..len).map(Reader::new))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    pub(super) caller: NodeId,
    pub(super) callee: NodeId,
    pub(super) secret: [u8; 16],
    pub(super) round: Round,
    pub(super) lane: Lane,
}

impl Greeting {
    pub(super) const LEN: usize = GREETING_MAGIC.len() + 3 * 16 + 4 + 1;

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = GREETING_MAGIC.to_vec();
        out.put_slice(&self.caller.to_bytes());
        out.put_slice(&self.callee.to_bytes());
        out.put_slice(&self.secret);
        out.put_u32_le(self.round.0);
        out.put_u8(self.lane.0);
        out
    }

    /// `None` while bytes are missing.
    pub(super) fn decode(bytes: &[u8]) -> Result<Option<Self>, Junk> {
        Ok(
            body(bytes, &GREETING_MAGIC, Self::LEN)?.and_then(|mut from| {
                Some(Self {
                    caller: NodeId::from_bytes(from.array().ok()?),
                    callee: NodeId::from_bytes(from.array().ok()?),
                    secret: from.array().ok()?,
                    round: Round(from.u32().ok()?),
                    lane: Lane(from.u8().ok()?),
                })
            }),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Welcome,
    Refused(Refusal),
    /// The listener has no descriptor to keep the connection with.
    Exhausted,
    /// The greeting was for another node.
    WrongNode,
}

impl Verdict {
    pub(super) const LEN: usize = ANSWER_MAGIC.len() + 16 + 1;

    /// The answer to a greeting for `callee`.
    pub(super) fn encode(self, callee: NodeId) -> Vec<u8> {
        let mut out = ANSWER_MAGIC.to_vec();
        out.put_slice(&callee.to_bytes());
        out.put_u8(match self {
            Self::Welcome => 0,
            Self::Refused(Refusal::Deleted) => 1,
            Self::Refused(Refusal::OtherTransport) => 2,
            Self::Refused(Refusal::Lost) => 5,
            Self::Exhausted => 3,
            Self::WrongNode => 4,
        });
        out
    }

    /// `None` while bytes are missing.
    pub(super) fn decode(bytes: &[u8], callee: NodeId) -> Result<Option<Self>, Junk> {
        let Some(mut from) = body(bytes, &ANSWER_MAGIC, Self::LEN)? else {
            return Ok(None);
        };
        if from.array() != Ok(callee.to_bytes()) {
            return Err(Junk);
        }
        Ok(Some(match from.u8() {
            Ok(0) => Self::Welcome,
            Ok(1) => Self::Refused(Refusal::Deleted),
            Ok(2) => Self::Refused(Refusal::OtherTransport),
            Ok(5) => Self::Refused(Refusal::Lost),
            Ok(3) => Self::Exhausted,
            Ok(4) => Self::WrongNode,
            _ => return Err(Junk),
        }))
    }
}
