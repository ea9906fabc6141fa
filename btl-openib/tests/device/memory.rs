//! Large transfers, and memory that changes under a registration.

use std::process::Command;

use btl::transport::Volatile;
use btl::{Access, Buffer, Bytes};

use crate::pair::{Pair, pattern};

fn pair() -> Pair {
    Pair::new(crate::node("socket"), crate::node("socket"))
}

/// More than soft-RoCE's largest message on older kernels.
#[test]
fn twenty_mebibytes_as_a_message_a_put_and_a_get() {
    let (mut pair, data) = (pair(), Bytes::from(pattern(0, (20 << 20) + 1)));
    pair.transfer(data.clone(), &data);
    let region = pair.nodes[1]
        .allocate_region(data.len(), Access::ALL)
        .unwrap();
    let (peer, key) = (pair.peers[0], region.key());
    let put = pair.nodes[0].put(peer, &key, 0, data.clone()).unwrap();
    pair.success(0, put);
    let get = pair.nodes[0]
        .get(peer, &key, 0, vec![0; data.len()])
        .unwrap();
    assert!(pair.success(0, get).buffer.into_vec() == data);
    assert_eq!(pair.counter(0, "staged_bytes"), 0);
}

struct Mapping(Buffer<Volatile>);

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the memory is mapped while `self` lives, and nothing writes it any more.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) }
    }
}

#[test]
fn memory_mapped_again_at_one_address_is_never_stale() {
    let (mut pair, mut addresses) = (pair(), Vec::new());
    for iteration in 0..8 {
        let (data, memory) = (
            pattern(iteration, 256 << 10),
            Buffer::private(256 << 10).unwrap(),
        );
        // SAFETY: the mapping is new, and as long as the data.
        unsafe { memory.as_ptr().copy_from(data.as_ptr(), data.len()) };
        addresses.push(memory.as_ptr());
        pair.transfer(Bytes::from_owner(Mapping(memory)), &data);
    }
    addresses.sort();
    addresses.dedup();
    assert!(addresses.len() < 8, "no address was used twice");
}

#[test]
fn parent_and_child_both_work_after_a_fork() {
    let mut pair = pair();
    let mut region = pair.nodes[1]
        .register_region(pattern(1, 100_000), Access::ALL)
        .unwrap();
    let (peer, key) = (pair.peers[0], region.key());
    let get = pair.nodes[0].get(peer, &key, 0, vec![0; 8]).unwrap();
    pair.success(0, get);

    let (mut seen, expected) = (vec![0; 100_000], pattern(1, 100_000));
    let (reader, writer) = std::io::pipe().unwrap();
    // SAFETY: the child takes no lock and allocates nothing before it exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(writer);
        // It keeps the pages shared until the parent is done.
        let _ = rustix::io::read(&reader, &mut [0]);
        let intact = region.read(0, &mut seen).is_ok() && seen == expected;
        // SAFETY: it runs none of the parent's destructors.
        unsafe { libc::_exit(i32::from(!intact)) };
    }

    region.write(0, &pattern(2, 100_000)).unwrap();
    let get = pair.nodes[0].get(peer, &key, 0, vec![0; 100_000]).unwrap();
    assert!(pair.success(0, get).buffer.into_vec() == pattern(2, 100_000));
    [8, 4000, 30_000]
        .into_iter()
        .for_each(|len| pair.ping(&pattern(3, len)));
    drop(writer);
    let mut status = -1;
    // SAFETY: `status` is a valid place for the result.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0);
}

#[test]
fn a_spawned_child_inherits_no_descriptor() {
    let count = || {
        let listing = Command::new("ls").arg("/proc/self/fd").output().unwrap();
        String::from_utf8(listing.stdout).unwrap().lines().count()
    };
    let before = count();
    let mut pair = Pair::new(crate::node("rdmacm"), crate::node("rdmacm"));
    pair.ping(b"");
    assert_eq!(count(), before);
}
