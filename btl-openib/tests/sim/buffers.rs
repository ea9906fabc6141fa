//! What the devices register of registered buffers, foreign memory and narrowed keys.

use btl::{Access, Buffer, Error};
use btl_openib::verbs::sim::{Fabric, Network, Profile};

use crate::job::{Job, TAG, pattern};

const LEN: usize = 300_000;

fn two_devices() -> Vec<Profile> {
    let mut devices = vec![Profile::infiniband(); 2];
    devices[1].name = "sim1".to_owned();
    devices
}

/// Sends, puts from and gets into each piece of one buffer, and returns the pieces.
fn use_pieces(job: &mut Job, mut whole: Buffer) -> [Buffer; 3] {
    let region = job[1].node.allocate_region(LEN, Access::ALL).unwrap();
    let (peer, key) = (job[0].peers[1], region.key());
    [100, 70_000, LEN - 70_100].map(|len| {
        let mut piece = whole.split_off(whole.len() - len);
        piece.copy_from_slice(&pattern(len, len));
        let id = job[0].node.send_owned(peer, TAG, piece).unwrap();
        job.expect(1, 0, &pattern(len, len));
        let piece = job.success(0, id).buffer;
        let id = job[0].node.put(peer, &key, 0, piece).unwrap();
        let mut piece = job.success(0, id).buffer;
        piece.fill(0);
        let id = job[0].node.get(peer, &key, 0, piece).unwrap();
        let piece = job.success(0, id).buffer;
        assert!(*piece == pattern(len, len));
        piece
    })
}

#[test]
fn a_buffer_is_registered_once_by_each_device_that_carries_it_until_it_is_dropped() {
    let mut unused = Profile::new(Network::RoceV1AndV2);
    unused.name = "sim2".to_owned();
    let job = Job::on(Fabric::new(1)).with([two_devices(), vec![unused]].concat(), &[]);
    let mut job = job.with(two_devices(), &[]).introduced();
    job.ping(0, 1);
    let before = job[0].host.live().mrs;
    for buffer in [
        Buffer::allocate(LEN).unwrap(),
        Buffer::register(vec![0; LEN]),
    ] {
        let registrations = job[0].counter("registrations");
        let pieces = use_pieces(&mut job, buffer);
        assert_eq!(job[0].counter("registrations"), registrations + 2);
        assert_eq!(job[0].host.live().mrs, before + 2);
        std::thread::spawn(move || drop(pieces)).join().unwrap();
        assert_eq!(job[0].host.live().mrs, before);
    }
    assert_eq!(job[0].counter("staged_bytes"), 0);
}

#[test]
fn a_buffer_that_outlives_its_node_is_no_longer_registered() {
    let mut job = Job::new(2, Profile::infiniband(), &[]);
    let (_pieces, host) = (
        use_pieces(&mut job, Buffer::allocate(LEN).unwrap()),
        job[0].host.clone(),
    );
    drop(job);
    assert_eq!(host.live().mrs, 0);
}

#[test]
fn a_buffer_that_cannot_be_pinned_is_copied_and_that_is_said_once() {
    // Classes that are set are not cut down, so the limit below leaves nothing.
    let params = [("openib.receive_queues", "P,256,128:S,4096,64:S,65536,64")];
    let mut roomy = Job::new(2, Profile::infiniband(), &params);
    roomy.ping(0, 1);
    let mut tight = Profile::infiniband();
    tight.locked_memory = roomy[0].host.live().registered_bytes;
    let job = Job::on(Fabric::new(1)).with(vec![tight], &params);
    let mut job = job.with(vec![Profile::infiniband()], &params).introduced();
    use_pieces(&mut job, Buffer::allocate(LEN).unwrap());
    assert_eq!(
        (
            job[0].counter("registrations"),
            job[0].shown("cannot register memory")
        ),
        (1, 1)
    );
}

#[test]
fn a_narrowed_key_has_a_registration_of_only_its_part() {
    let mut job = Job::new(2, Profile::infiniband(), &[]);
    job.ping(0, 1);
    let region = job[1].node.allocate_region(LEN, Access::ALL).unwrap();
    let (before, peer) = (job[1].host.live().registered_bytes, job[0].peers[1]);
    let key = region.key().narrow(4096..8192, Access::READ).unwrap();
    let id = job[0].node.get(peer, &key, 0, vec![0; 4096]).unwrap();
    job.success(0, id);
    assert_eq!(job[1].host.live().registered_bytes, before + 4096);
    let id = job[1].node.revoke(region).unwrap();
    job.success(1, id);
    assert_eq!(job[1].host.live().registered_bytes, before);
}

/// The peer reaches only the second of the owner's ports, so the key's first is not its own.
#[test]
fn a_published_key_works_on_whichever_rails_a_peer_has() {
    let mut devices = two_devices();
    devices[0] = Profile::new(Network::RoceV1AndV2);
    let job = Job::on(Fabric::new(1)).with(vec![Profile::infiniband()], &[]);
    let mut job = job.with(devices, &[]).introduced();
    job.ping(0, 1);
    let mut bytes = pattern(1, LEN);
    // SAFETY: the vector is the owner, and nothing else uses its bytes.
    let memory = unsafe { Buffer::from_raw_parts(bytes.as_mut_ptr(), LEN, Access::READ, bytes) };
    let (region, peer) = (
        job[1].node.register_region(memory, Access::READ).unwrap(),
        job[0].peers[1],
    );
    let frames = job[0].counter("frames");
    let id = job[0]
        .node
        .get(peer, &region.key(), 0, vec![0; LEN])
        .unwrap();
    assert!(*job.success(0, id).buffer == pattern(1, LEN));
    assert_eq!(job[0].counter("frames"), frames);
}

#[test]
fn the_owners_atomics_are_refused_once_a_device_does_those_of_peers() {
    let mut job = Job::new(2, Profile::infiniband(), &[("btl.device_atomics", "true")]);
    let (region, peer) = (
        job[1].node.allocate_region(8, Access::ALL).unwrap(),
        job[0].peers[1],
    );
    let id = job[0].node.fetch_add(peer, &region.key(), 0, 1).unwrap();
    job.success(0, id);
    assert!(matches!(region.word(0), Err(Error::DeviceAtomics)));
}
