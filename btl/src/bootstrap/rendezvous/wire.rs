//! What ranks and the root say to each other.
//!
//! Frames follow the proof of the key. Each is a kind byte, the body's length as a little-endian
//! `u64`, and the body. The proof's version covers them.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::bootstrap::job::Gathered;

const HEADER: usize = 1 + 8;
pub(super) const LONGEST_HELLO: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Message {
    Hello {
        rank: usize,
        size: usize,
    },
    /// The root knows this rank, and will speak again when the job has formed or failed.
    Admitted,
    /// The rank has left this job in good order, and is to call again for the next.
    Later,
    Formed,
    Contribution(Vec<u8>),
    Gathered(Gathered),
    Failed(Fault),
    /// The rank has dropped its job, with no failure so far.
    Leaving,
    /// The rank has ended well.
    Succeeded,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Fault {
    /// The caller's rank has died or failed.
    Replacement {
        rank: usize,
    },
    WrongSize {
        root: usize,
    },
    Duplicate {
        rank: usize,
    },
    Missing {
        ranks: Vec<usize>,
        refused: usize,
        waited: Duration,
    },
    Lost {
        rank: usize,
    },
    /// A system call failed at the root.
    System {
        errno: i32,
    },
    /// The root has reached its limit on open files, which other ranks may not share.
    OpenFiles {
        limit: u64,
    },
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("a message is malformed")]
pub(super) struct BadMessage;

impl Message {
    pub(super) fn encode(&self) -> Bytes {
        let mut body = Vec::new();
        let mut put = |numbers: &[usize], bytes: &[u8]| {
            numbers.iter().for_each(|&n| body.put_u64_le(n as u64));
            body.put_slice(bytes);
        };
        match self {
            Self::Hello { rank, size } => put(&[*rank, *size], &[]),
            Self::Admitted | Self::Later | Self::Formed | Self::Leaving | Self::Succeeded => {}
            Self::Contribution(bytes) => put(&[], bytes),
            Self::Gathered(all) => all.iter().for_each(|one| put(&[one.len()], one)),
            Self::Failed(Fault::WrongSize { root }) => put(&[*root], &[]),
            Self::Failed(
                Fault::Duplicate { rank } | Fault::Lost { rank } | Fault::Replacement { rank },
            ) => put(&[*rank], &[]),
            Self::Failed(Fault::System { errno }) => put(&[*errno as usize], &[]),
            Self::Failed(Fault::OpenFiles { limit }) => put(&[*limit as usize], &[]),
            Self::Failed(Fault::Missing {
                ranks,
                refused,
                waited,
            }) => {
                put(&[*refused, waited.as_millis() as usize], &[]);
                put(ranks, &[]);
            }
        }
        let length = (body.len() as u64).to_le_bytes();
        [&[self.kind()][..], &length, &body].concat().into()
    }

    fn kind(&self) -> u8 {
        match self {
            Self::Hello { .. } => 0,
            Self::Admitted => 1,
            Self::Formed => 2,
            Self::Contribution(_) => 3,
            Self::Gathered(_) => 4,
            Self::Failed(Fault::Replacement { .. }) => 5,
            Self::Failed(Fault::WrongSize { .. }) => 6,
            Self::Failed(Fault::Duplicate { .. }) => 7,
            Self::Failed(Fault::Missing { .. }) => 8,
            Self::Failed(Fault::Lost { .. }) => 9,
            Self::Failed(Fault::System { .. }) => 10,
            Self::Failed(Fault::OpenFiles { .. }) => 11,
            Self::Later => 12,
            Self::Leaving => 13,
            Self::Succeeded => 14,
        }
    }

    /// Removes the first message from `input` if all of it is there. A body above `limit` is
    /// refused from its header.
    pub(super) fn take(input: &mut BytesMut, limit: usize) -> Result<Option<Self>, BadMessage> {
        let Some(mut header) = input.get(..HEADER) else {
            return Ok(None);
        };
        let kind = header.get_u8();
        let length = number(&mut header).filter(|&length| length <= limit);
        let length = length.ok_or(BadMessage)?;
        if input.len() - HEADER < length {
            return Ok(None);
        }
        let frame = input.split_to(HEADER + length);
        let message = Self::decode(kind, &mut &frame[HEADER..]);
        message.map(Some).ok_or(BadMessage)
    }

    fn decode(kind: u8, body: &mut &[u8]) -> Option<Self> {
        Some(match kind {
            0 => Self::Hello {
                rank: number(body)?,
                size: number(body)?,
            },
            1 => Self::Admitted,
            2 => Self::Formed,
            3 => Self::Contribution(body.to_vec()),
            4 => Self::Gathered(repeated(body, |body| {
                let length = number(body)?;
                body.split_off(..length).map(<[u8]>::to_vec)
            })?),
            5 => Self::Failed(Fault::Replacement {
                rank: number(body)?,
            }),
            6 => Self::Failed(Fault::WrongSize {
                root: number(body)?,
            }),
            7 => Self::Failed(Fault::Duplicate {
                rank: number(body)?,
            }),
            8 => Self::Failed(Fault::Missing {
                refused: number(body)?,
                waited: Duration::from_millis(number(body)? as u64),
                ranks: repeated(body, number)?,
            }),
            9 => Self::Failed(Fault::Lost {
                rank: number(body)?,
            }),
            10 => Self::Failed(Fault::System {
                errno: number(body)?.try_into().ok()?,
            }),
            11 => Self::Failed(Fault::OpenFiles {
                limit: number(body)? as u64,
            }),
            12 => Self::Later,
            13 => Self::Leaving,
            14 => Self::Succeeded,
            _ => return None,
        })
    }
}

fn number(body: &mut &[u8]) -> Option<usize> {
    let bytes = body.split_off(..8)?.try_into().ok()?;
    u64::from_le_bytes(bytes).try_into().ok()
}

fn repeated<T>(body: &mut &[u8], item: impl Fn(&mut &[u8]) -> Option<T>) -> Option<Vec<T>> {
    std::iter::from_fn(|| (!body.is_empty()).then(|| item(body))).collect()
}

/// Reads rendezvous messages from `bytes`. Each must survive being written and read again.
#[cfg(fuzzing)]
pub fn fuzz(bytes: &[u8]) {
    let mut input = BytesMut::from(bytes);
    while let Ok(Some(message)) = Message::take(&mut input, 1 << 20) {
        let again = Message::take(&mut message.encode().into(), 1 << 20);
        assert_eq!(again, Ok(Some(message)));
    }
}
