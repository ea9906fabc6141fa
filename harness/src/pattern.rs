//! Contents that can be checked: every byte depends on its position and on which message it is in.

const WORD: usize = size_of::<u64>();
/// Odd, so no word repeats within a message.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The contents of one message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pattern(u64);

/// The first byte that is not what it should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("byte {offset} is {found:#04x} instead of {expected:#04x}")]
pub(crate) struct Mismatch {
    offset: usize,
    expected: u8,
    found: u8,
}

impl Pattern {
    /// Message `number` of `sender`. Even the first byte differs from that of the message before.
    #[inline]
    pub(crate) fn new(sender: usize, number: u64) -> Self {
        let sender = (sender as u64 + 1).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        Self(number.wrapping_mul(0x94d0_49bb_1331_11eb) ^ sender)
    }

    #[inline]
    fn word(self, index: usize) -> [u8; WORD] {
        let word = self.0.wrapping_add((index as u64).wrapping_mul(STEP));
        word.to_le_bytes()
    }

    #[inline]
    pub(crate) fn fill(self, bytes: &mut [u8]) {
        let (words, tail) = bytes.as_chunks_mut::<WORD>();
        for (index, word) in words.iter_mut().enumerate() {
            *word = self.word(index);
        }
        for (byte, value) in tail.iter_mut().zip(self.word(words.len())) {
            *byte = value;
        }
    }

    #[inline]
    pub(crate) fn check(self, bytes: &[u8]) -> Result<(), Mismatch> {
        let (words, _) = bytes.as_chunks::<WORD>();
        let good = |(index, word): &(usize, &[u8; WORD])| **word == self.word(*index);
        let checked = words.iter().enumerate().take_while(good).count() * WORD;
        for (offset, &found) in bytes.iter().enumerate().skip(checked) {
            let expected = self.word(offset / WORD)[offset % WORD];
            if found != expected {
                return Err(Mismatch {
                    offset,
                    expected,
                    found,
                });
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_is_found() {
        for length in 0..40 {
            let (pattern, mut bytes) = (Pattern::new(3, 7), vec![0; length]);
            pattern.fill(&mut bytes);
            assert_eq!(pattern.check(&bytes), Ok(()));
            for offset in 0..length {
                bytes[offset] ^= 0x10;
                assert_eq!(pattern.check(&bytes).unwrap_err().offset, offset);
                bytes[offset] ^= 0x10;
            }
        }
    }

    #[test]
    fn a_stale_shifted_or_foreign_message_is_found() {
        let mut bytes = [0; 64];
        for number in 0..1000 {
            Pattern::new(0, number).fill(&mut bytes);
            assert!(Pattern::new(0, number + 1).check(&bytes[..1]).is_err());
            assert!(Pattern::new(1, number).check(&bytes[..1]).is_err());
            assert!(Pattern::new(0, number).check(&bytes[8..]).is_err());
        }
    }
}
