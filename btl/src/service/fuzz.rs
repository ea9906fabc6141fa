//! The way in for fuzz targets. No other build has it.

use super::Message;

/// Reads `bytes` as what follows the proof of a service's key. What is accepted must survive being
/// written and read again.
pub fn message(bytes: &[u8]) {
    let whole = Message::len(bytes).ok().and_then(|len| bytes.get(..len));
    if let Some(Ok(message)) = whole.map(Message::decode) {
        assert_eq!(Message::decode(&message.encode()).unwrap(), message);
    }
}

/// The bytes with which a caller proves `key` to a listener that has sent `challenge`, or with no
/// challenge its greeting.
pub fn proof(key: &[u8], nonce: [u8; 16], challenge: Option<&[u8]>) -> Vec<u8> {
    use crate::proof::{Key, Purpose};
    let key = Key::new(Purpose::Service, key);
    match challenge {
        Some(challenge) => key.respond(nonce, challenge).unwrap().unwrap().to_vec(),
        None => key.greet(nonce),
    }
}
