//! What a client asks a server to answer, for one size of one benchmark.

use bytes::Buf;

use super::payload::Contents;
use crate::cli::{Bench, Buffers, Op};

const VERSION: u8 = 1;
/// `None` is ping-pong.
const TESTS: [Option<Op>; 4] = [None, Some(Op::Send), Some(Op::Put), Some(Op::Get)];
const CONTENTS: [Contents; 3] = [Contents::Ignored, Contents::Touched, Contents::Verified];
const BUFFERS: [Buffers; 2] = [Buffers::Heap, Buffers::Registered];

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The operation of a stream, or `None` for ping-pong.
    pub(super) stream: Option<Op>,
    pub(super) size: usize,
    pub(super) contents: Contents,
    pub(super) buffers: Buffers,
}

impl Plan {
    /// The longest message that a server takes.
    pub(super) const MAX_SIZE: usize = 1 << 30;

    pub(super) fn new(stream: Option<Op>, size: usize, bench: &Bench) -> Self {
        Self {
            stream,
            size,
            contents: Contents::of(bench),
            buffers: bench.buffers,
        }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        fn place<T: PartialEq>(all: &[T], one: T) -> u8 {
            all.iter().take_while(|&it| *it != one).count() as u8
        }
        let choices = [
            VERSION,
            place(&TESTS, self.stream),
            place(&CONTENTS, self.contents),
            place(&BUFFERS, self.buffers),
        ];
        [&choices[..], &(self.size as u64).to_le_bytes()].concat()
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[VERSION, test, contents, buffers], mut from) = bytes.split_first_chunk()? else {
            return None;
        };
        Some(Self {
            stream: *TESTS.get(usize::from(test))?,
            contents: *CONTENTS.get(usize::from(contents))?,
            buffers: *BUFFERS.get(usize::from(buffers))?,
            size: (from.try_get_u64_le().ok()?.try_into().ok())
                .filter(|&size| size <= Self::MAX_SIZE)?,
        })
    }
}
