//! The challenge and response by which both ends of a socket prove that they hold a key.
//!
//! Nodes, services and the rendezvous begin every connection with it. Each tag is an HMAC-SHA-256 under the
//! key, of the purpose, the message's name and the nonces so far.
//!
//! | Message | From | Holds |
//! |---|---|---|
//! | greeting | caller | magic, the caller's nonce, a tag |
//! | challenge | listener | magic, the listener's nonce, a tag: the listener's proof |
//! | response | caller | a tag: the caller's proof |
//!
//! A greeting can be replayed, so its tag proves nothing. It lets the listener wait without a
//! deadline for a caller that is busy, and keeps it from making tags for strangers.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

const CALLER_MAGIC: [u8; 4] = *b"btl?";
const LISTENER_MAGIC: [u8; 4] = *b"btl!";
const VERSION: u8 = 2;

/// The length of a response.
pub(crate) const TAG_LEN: usize = 32;
/// The length of a greeting, and of a challenge.
pub(crate) const OPENING_LEN: usize = CALLER_MAGIC.len() + 1 + size_of::<Nonce>() + TAG_LEN;

/// Random bytes that are used for one handshake.
pub(crate) type Nonce = [u8; 16];
/// Bytes that only the holders of a key know, to hide one secret with.
pub(crate) type Mask = [u8; 16];
type Tag = [u8; TAG_LEN];

/// What a connection is for. A proof made for one purpose is worthless for another.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(crate) enum Purpose {
    Node,
    Rendezvous,
    Service,
    /// Deriving the secret of one client.
    Client,
}

#[derive(Clone, Copy)]
#[repr(u8)]
enum Step {
    Greeting,
    Challenge,
    Response,
    Derivation,
}

/// Why the other end is not believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Unproved {
    #[error("what answers there is not btl")]
    Junk,
    #[error("the other side speaks version {0} of the handshake, and this build version {VERSION}")]
    Version(u8),
    #[error("the other side does not hold the key")]
    WrongKey,
}

/// A key, ready to make and check tags.
#[derive(Clone)]
pub(crate) struct Key(Hmac<Sha256>);

impl Key {
    pub(crate) fn new(purpose: Purpose, secret: &[u8]) -> Self {
        let mac = Hmac::new_from_slice(secret).expect("HMAC takes a key of any length");
        Self(mac.chain_update([VERSION, purpose as u8]))
    }

    fn mac(&self, step: Step, nonces: &[Nonce]) -> Hmac<Sha256> {
        let mac = self.0.clone().chain_update([step as u8]);
        mac.chain_update(nonces.as_flattened())
    }

    fn tag(&self, step: Step, nonces: &[Nonce]) -> Tag {
        self.mac(step, nonces).finalize().into_bytes().into()
    }

    /// It takes the same time wherever the tag is wrong.
    fn check(&self, step: Step, nonces: &[Nonce], tag: &[u8]) -> Result<(), Unproved> {
        let checked = self.mac(step, nonces).verify_slice(tag);
        checked.map_err(|_| Unproved::WrongKey)
    }

    /// Secret bytes that depend on the key and on `from`.
    pub(crate) fn derive(&self, from: &[u8]) -> [u8; 16] {
        let mac = self.mac(Step::Derivation, &[]).chain_update(from);
        let tag = mac.finalize().into_bytes();
        std::array::from_fn(|at| tag[at])
    }

    /// A mask for the one connection that had these nonces.
    pub(crate) fn mask(&self, nonces: Nonces) -> Mask {
        self.derive([nonces.caller, nonces.listener].as_flattened())
    }

    /// Caller: the first message.
    pub(crate) fn greet(&self, nonce: Nonce) -> Vec<u8> {
        opening(CALLER_MAGIC, nonce, self.tag(Step::Greeting, &[nonce]))
    }

    /// Caller: checks the listener's proof, and gives its own. `None` while bytes are missing.
    pub(crate) fn respond(&self, own: Nonce, challenge: &[u8]) -> Result<Option<Tag>, Unproved> {
        Ok(self.answer(own, challenge)?.map(|answer| answer.0))
    }

    /// [`Key::respond`], with both nonces.
    pub(crate) fn answer(
        &self,
        caller: Nonce,
        challenge: &[u8],
    ) -> Result<Option<(Tag, Nonces)>, Unproved> {
        let Some((listener, tag)) = read_opening(LISTENER_MAGIC, challenge)? else {
            return Ok(None);
        };
        self.check(Step::Challenge, &[caller, listener], tag)?;
        let response = self.tag(Step::Response, &[caller, listener]);
        Ok(Some((response, Nonces { caller, listener })))
    }

    /// Listener: checks a greeting, and gives the caller's nonce. `None` while bytes are missing.
    pub(crate) fn read_greeting(&self, greeting: &[u8]) -> Result<Option<Nonce>, Unproved> {
        let Some((nonce, tag)) = read_opening(CALLER_MAGIC, greeting)? else {
            return Ok(None);
        };
        self.check(Step::Greeting, &[nonce], tag)?;
        Ok(Some(nonce))
    }

    /// Listener: its proof, which is also what the caller must answer.
    pub(crate) fn challenge(&self, nonces: Nonces) -> Vec<u8> {
        let tag = self.tag(Step::Challenge, &[nonces.caller, nonces.listener]);
        opening(LISTENER_MAGIC, nonces.listener, tag)
    }

    /// Listener: checks the caller's proof.
    pub(crate) fn check_response(&self, nonces: Nonces, response: &[u8]) -> Result<(), Unproved> {
        self.check(Step::Response, &[nonces.caller, nonces.listener], response)
    }
}

impl std::fmt::Debug for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Key(..)")
    }
}

/// What a listener keeps of a caller that it has challenged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Nonces {
    pub(crate) caller: Nonce,
    pub(crate) listener: Nonce,
}

impl Unproved {
    /// What a listener says before it hangs up: a challenge that no key made, from which the caller
    /// learns that its key or its version is wrong. Junk gets no answer.
    pub(crate) fn answer(self) -> Option<Vec<u8>> {
        (self != Self::Junk).then(|| opening(LISTENER_MAGIC, Nonce::default(), Tag::default()))
    }
}

/// The nonce of a whole greeting, whatever key made it.
pub(super) fn nonce_of(greeting: &[u8]) -> Option<Nonce> {
    Some(read_opening(CALLER_MAGIC, greeting).ok()??.0)
}

fn opening(magic: [u8; 4], nonce: Nonce, tag: Tag) -> Vec<u8> {
    [&magic[..], &[VERSION], &nonce, &tag].concat()
}

fn read_opening(magic: [u8; 4], bytes: &[u8]) -> Result<Option<(Nonce, &[u8])>, Unproved> {
    match bytes.strip_prefix(&magic) {
        None if magic.starts_with(bytes) => Ok(None),
        None => Err(Unproved::Junk),
        Some([]) => Ok(None),
        Some([VERSION, fields @ ..]) => Ok(fields
            .split_first_chunk()
            .and_then(|(nonce, rest)| Some((*nonce, rest.get(..TAG_LEN)?)))),
        Some(&[version, ..]) => Err(Unproved::Version(version)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NONCES: Nonces = Nonces {
        caller: [1; 16],
        listener: [2; 16],
    };

    /// The three messages, and whether each is accepted by a holder of `other`.
    fn accepted_by(other: &Key, damage: impl Fn(&mut Vec<u8>)) -> [bool; 3] {
        let key = Key::new(Purpose::Node, b"secret");
        let (mut greeting, mut challenge) = (key.greet(NONCES.caller), key.challenge(NONCES));
        let response = key.respond(NONCES.caller, &challenge).unwrap().unwrap();
        let mut response = response.to_vec();
        [&mut greeting, &mut challenge, &mut response]
            .into_iter()
            .for_each(damage);
        [
            matches!(other.read_greeting(&greeting), Ok(Some(_))),
            matches!(other.respond(NONCES.caller, &challenge), Ok(Some(_))),
            other.check_response(NONCES, &response).is_ok(),
        ]
    }

    #[test]
    fn only_the_same_key_and_purpose_and_every_byte_unchanged_will_do() {
        let key = Key::new(Purpose::Node, b"secret");
        assert_eq!(accepted_by(&key, |_| {}), [true; 3]);
        for other in [
            Key::new(Purpose::Node, b"secreu"),
            Key::new(Purpose::Rendezvous, b"secret"),
        ] {
            assert_eq!(accepted_by(&other, |_| {}), [false; 3]);
        }
        for at in 0..OPENING_LEN {
            let flip = |bytes: &mut Vec<u8>| {
                let at = at % bytes.len();
                bytes[at] ^= 1;
            };
            assert_eq!(accepted_by(&key, flip), [false; 3], "byte {at}");
            let cut = |bytes: &mut Vec<u8>| bytes.truncate(at % bytes.len());
            assert_eq!(accepted_by(&key, cut), [false; 3], "{at} bytes");
        }
    }

    #[test]
    fn no_message_stands_in_for_another() {
        let key = Key::new(Purpose::Node, b"secret");
        let challenge = key.challenge(NONCES);
        let reflected = &challenge[OPENING_LEN - TAG_LEN..];
        assert!(key.check_response(NONCES, reflected).is_err());
        let echo = [&LISTENER_MAGIC[..], &key.greet(NONCES.caller)[4..]].concat();
        assert_eq!(key.respond(NONCES.caller, &echo), Err(Unproved::WrongKey));
        assert_eq!(key.respond([3; 16], &challenge), Err(Unproved::WrongKey));
    }

    #[test]
    fn a_caller_learns_of_a_wrong_key_and_of_another_version() {
        let key = Key::new(Purpose::Node, b"secret");
        let answer = Unproved::WrongKey.answer().unwrap();
        assert_eq!(key.respond([0; 16], &answer), Err(Unproved::WrongKey));
        assert_eq!(key.respond([0; 16], b"btl!\x07"), Err(Unproved::Version(7)));
        assert_eq!(key.read_greeting(b"GET"), Err(Unproved::Junk));
    }
}
