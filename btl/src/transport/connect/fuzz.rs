//! The way in for fuzz targets. No other build has it.

use super::handshake::{Greeting, Verdict};
use crate::transport::NodeId;

/// Reads `bytes` as each message of the handshake. What is accepted must be written back the same.
pub fn handshake(bytes: &[u8]) {
    if let Ok(Some(greeting)) = Greeting::decode(bytes) {
        assert!(bytes.starts_with(&greeting.encode()));
    }
    let callee = NodeId::from_bytes([0; 16]);
    if let Ok(Some(verdict)) = Verdict::decode(bytes, callee) {
        assert!(bytes.starts_with(&verdict.encode(callee)));
    }
}
