//! The entry points for fuzz targets.

use crate::setup::message::Message;
pub use crate::verbs::sim::damage::{DUE, Damage};

/// Reads `bytes` as a control message. A hello must survive being written and read again.
pub fn control_message(bytes: &[u8]) {
    if let Ok(hello @ Message::Hello(_)) = Message::read(bytes) {
        assert_eq!(Message::read(&hello.to_bytes()), Ok(hello));
    }
}
