//! Keeping the kernel's copies aligned.
//!
//! A write to an idle socket is copied to the start of a page, and read from there. On Zen 3 such a
//! copy (`rep movsb`) is 17 times slower if its destination lies 1 to 31 bytes further into a page
//! than its source. A record's header would put a page-aligned payload just there, and so would the
//! allocator a read buffer. So both start on a cache line.

use bytemuck::{Pod, Zeroable};

use crate::outbox::Outbox;
use crate::record::{self, HEADER};

pub(crate) const LINE: usize = 64;

/// From this length on, the padding adds under 1% to a payload.
const PAD_FROM: usize = 8 << 10;

/// What read buffers are made of.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Line([u8; LINE]);

/// Queues padding so that a long payload, behind `prefix` more bytes, starts on a line of the write.
pub(crate) fn pad(outbox: &mut Outbox, prefix: usize, payload_len: usize) {
    if payload_len >= PAD_FROM {
        let start = outbox.len() + HEADER + prefix;
        let (header, zeros) = record::padding(start.next_multiple_of(LINE) - start);
        outbox.push(&header);
        outbox.push(zeros);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Record;

    #[test]
    fn a_long_payload_starts_on_a_line_whatever_waits() {
        for waiting in 0..2 * LINE {
            let mut outbox = Outbox::default();
            outbox.push(&vec![0; waiting]);
            pad(&mut outbox, HEADER, PAD_FROM - 1);
            assert_eq!(outbox.len(), waiting);

            pad(&mut outbox, HEADER, PAD_FROM);
            assert_eq!((outbox.len() + HEADER) % LINE, 0);
            let written = outbox.write([&[], &[]], |parts| {
                let padding = &parts[0][waiting..];
                let (size, record) = Record::decode(padding)?;
                assert_eq!((size, record), (padding.len(), Some(Record::Padding)));
                Ok::<_, crate::Violation>(parts[0].len())
            });
            assert!(written.unwrap() < waiting + HEADER + LINE);
        }
    }
}
