//! The way in for fuzz targets. No other build has it.

use super::handshake::{Introduction, Verdict};
use crate::proof::{Key, Nonces, OPENING_LEN, Purpose, TAG_LEN};

/// Reads `bytes` as each message of the handshake, and as damage to each genuine one. Only the
/// genuine ones may pass for a proof, and what is accepted must be written back the same.
pub fn handshake(bytes: &[u8]) {
    let key = Key::new(Purpose::Node, b"the fuzzer does not know this");
    let nonces = Nonces {
        caller: [1; 16],
        listener: [2; 16],
    };
    let (greeting, challenge) = (key.greet(nonces.caller), key.challenge(nonces));
    let response = key.respond(nonces.caller, &challenge).unwrap().unwrap();
    let damaged = |genuine: &[u8]| -> Vec<u8> {
        let mask = bytes.iter().chain(std::iter::repeat(&0));
        genuine.iter().zip(mask).map(|(a, b)| a ^ b).collect()
    };
    for offered in [bytes, &damaged(&greeting)] {
        let is_accepted = matches!(key.read_greeting(offered), Ok(Some(_)));
        assert_eq!(is_accepted, offered.get(..OPENING_LEN) == Some(&greeting));
    }
    for offered in [bytes, &damaged(&challenge)] {
        let is_accepted = matches!(key.respond(nonces.caller, offered), Ok(Some(_)));
        assert_eq!(is_accepted, offered.get(..OPENING_LEN) == Some(&challenge));
    }
    for offered in [&bytes[..bytes.len().min(TAG_LEN)], &damaged(&response)] {
        let is_accepted = key.check_response(nonces, offered).is_ok();
        assert_eq!(is_accepted, offered == response);
    }
    if let Ok(introduction) = Introduction::decode(bytes) {
        assert!(bytes.starts_with(&introduction.encode()));
    }
    if let Some(verdict) = bytes.first().copied().and_then(Verdict::decode) {
        assert_eq!(verdict.encode(), bytes[0]);
    }
}
