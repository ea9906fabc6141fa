//! A one-sided key-value read: rank 0 holds a hash table, and the others look keys up in it with
//! `get`. No code of rank 0 sees a request.
//!
//! ```text
//! btl-harness run -n 3 -- target/debug/examples/key_value France Peru Atlantis
//! ```

use std::error::Error;

use btl::shared::SharedNode;
use btl::{Access, Node, Peer, Region, RegionKey, bootstrap};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;

const CAPITALS: [(&str, &str); 4] = [
    ("France", "Paris"),
    ("Japan", "Tokyo"),
    ("Kenya", "Nairobi"),
    ("Peru", "Lima"),
];

/// A slot holds `key=value` and then zeros, or only zeros.
const SLOT_LEN: usize = 64;
const SLOTS: usize = 8;

/// The offsets of the slots in which `key` may be, in the order to try them.
fn probes(key: &str) -> impl Iterator<Item = usize> {
    let hash = key
        .bytes()
        .fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % SLOTS);
    (0..SLOTS).map(move |step| (hash + step) % SLOTS * SLOT_LEN)
}

fn publish(node: &SharedNode) -> Result<Region, Box<dyn Error>> {
    let mut table = vec![0; SLOTS * SLOT_LEN];
    for (key, value) in CAPITALS {
        let free = probes(key)
            .find(|&offset| table[offset] == 0)
            .ok_or("the table is full")?;
        let entry = format!("{key}={value}");
        table[free..][..entry.len()].copy_from_slice(entry.as_bytes());
    }
    let mut region = node.allocate_region(table.len(), Access::READ)?;
    region.write(0, &table)?;
    Ok(region)
}

fn look_up(
    node: &SharedNode,
    owner: Peer,
    table: &RegionKey,
    key: &str,
) -> btl::Result<Option<String>> {
    let mut slot = vec![0; SLOT_LEN];
    for offset in probes(key) {
        slot = node.get(owner, table, offset as u64, slot)?;
        match String::from_utf8_lossy(&slot)
            .trim_end_matches('\0')
            .split_once('=')
        {
            Some((found, value)) if found == key => return Ok(Some(value.to_owned())),
            Some(_) => {}
            None => break,
        }
    }
    Ok(None)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut job = bootstrap::from_env()?;
    // Its thread serves the gets on transports that cannot reach memory by themselves.
    let node = SharedNode::new(
        Node::builder()
            .with(Loopback)
            .with(Sm)
            .with(OpenIb)
            .with(Tcp)
            .open()?,
    )?;
    let owner = node.add_procs(&job.exchange(node.address())?)?[0];

    let region = (job.rank() == 0).then(|| publish(&node)).transpose()?;
    let ours = region
        .as_ref()
        .map(|region| region.key().to_bytes())
        .unwrap_or_default();
    let table = RegionKey::from_bytes(&job.all_gather(&ours)?[0])?;
    if region.is_none() {
        for key in std::env::args().skip(1) {
            let value = look_up(&node, owner, &table, &key)?;
            println!(
                "rank {}: {key} -> {}",
                job.rank(),
                value.as_deref().unwrap_or("nothing")
            );
        }
    }
    // The region must outlive the last read.
    job.barrier()?;
    Ok(node.close()?)
}
