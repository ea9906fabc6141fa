//! Addresses, with each transport's part of them, and region keys.

#![no_main]

use std::sync::LazyLock;

use btl::help::Help;
use btl::{Address, Node, RegionKey};
use btl_fuzz::simulated_openib;
use libfuzzer_sys::fuzz_target;

fn node() -> Node {
    let builder = simulated_openib(0)().with(btl_sm::Sm).with(btl_tcp::Tcp);
    builder
        .param("tcp.if_include", "lo")
        .help(Help::callback(|_| {}))
        .open()
        .unwrap()
}

static VALID: LazyLock<Vec<u8>> = LazyLock::new(|| node().address().as_bytes().to_vec());
static NODE: LazyLock<std::sync::Mutex<Node>> = LazyLock::new(|| node().into());

/// Puts the checksum right, which a fuzzer would never guess.
fn sealed(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

fuzz_target!(|input: &[u8]| {
    for bytes in [input, &sealed(input.to_vec())] {
        if let Ok(key) = RegionKey::from_bytes(bytes) {
            assert_eq!(RegionKey::from_bytes(&key.to_bytes()), Ok(key));
        }
        if let Ok(address) = Address::from_bytes(bytes) {
            assert_eq!(
                address.to_string().parse::<Address>().unwrap().as_bytes(),
                bytes
            );
        }
    }
    let _ = String::from_utf8_lossy(input).parse::<Address>();

    // A real address with some bytes changed gets as far as the transports. Adding a peer and
    // deleting it unused connects to nothing.
    let mut changed = VALID[..VALID.len() - 4].to_vec();
    for &[low, high, byte] in input.as_chunks().0 {
        changed[usize::from(u16::from_le_bytes([low, high])) % (VALID.len() - 4)] = byte;
    }
    if let Ok(address) = Address::from_bytes(&sealed(changed)) {
        let node = &mut *NODE.lock().unwrap();
        let peers = node.add_procs(&[address]).unwrap();
        let route = node.route(peers[0]).unwrap();
        assert!(!format!("{} {}", route.host, route.passed_over).contains(char::is_control));
        node.del_procs(&peers).unwrap();
    }
});
