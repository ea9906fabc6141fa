//! Each kind of owned memory in each operation, also when that is cut short, and headers.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Factory;
use super::cluster::{Cluster, PATIENCE, TAG, contents, pattern};
use crate::{Access, Buffer, Bytes, Error, Event, Node};

/// Makes buffers of each kind, and checks in the end that the foreign ones were all let go.
#[derive(Default)]
pub(super) struct Kinds(Arc<()>);

impl Kinds {
    pub(super) fn foreign(&self, mut bytes: Vec<u8>, access: Access) -> Buffer {
        let (start, len) = (bytes.as_mut_ptr(), bytes.len());
        // SAFETY: the vector is the owner, and nothing else uses its bytes.
        unsafe { Buffer::from_raw_parts(start, len, access, (bytes, Arc::clone(&self.0))) }
    }

    /// A writable buffer of each kind with these bytes. The registered ones are inner pieces.
    fn all(&self, bytes: &[u8]) -> [Buffer; 4] {
        let padded = || [&[0; 8], bytes, &[0; 8]].concat();
        let mut allocated = Buffer::allocate(bytes.len() + 16).expect("allocate");
        allocated.copy_from_slice(&padded());
        let wholes = [
            allocated,
            Buffer::register(padded()),
            self.foreign(padded(), Access::ALL),
        ];
        let [a, b, c] = wholes.map(|mut whole| {
            drop(whole.split_off(bytes.len() + 8));
            whole.split_off(8)
        });
        [bytes.to_vec().into(), a, b, c]
    }

    #[track_caller]
    pub(super) fn assert_released(&self) {
        assert_eq!(
            Arc::strong_count(&self.0),
            1,
            "foreign memory is still held"
        );
    }
}

/// The buffer must be the caller's own again.
#[track_caller]
fn assert_returned(buffer: &Buffer, start: *const u8) {
    assert!(buffer.as_ptr() == start && buffer.is_writable());
}

pub fn each_kind_of_memory_is_sent_and_landed_in(factory: Factory<'_>) {
    let (mut cluster, kinds) = (Cluster::new(factory, 2), Kinds::default());
    let [short, announced, fetched] = cluster.kinds();
    for len in [short, announced, fetched] {
        let data = pattern(len, len);
        let mut landings = kinds.all(&vec![0; len + 5]);
        landings.rotate_left(usize::from(len == announced));
        for (source, landing) in kinds.all(&data).into_iter().zip(landings) {
            let (from, into) = (source.as_ptr(), landing.as_ptr());
            cluster[1].heard.buffers = Vec::from_iter((len != short).then_some(landing));
            let (node, peer) = cluster.pair(0, 1);
            let id = node.send_owned(peer, TAG, source).expect("send_owned");
            cluster.expect(1, 0, &data);
            assert_returned(&cluster.success(0, id).buffer, from);
            if len != short {
                let landed = cluster[1].heard.landed.pop().expect("it has landed");
                assert_returned(&landed, into);
                assert_eq!((landed.len(), landed.capacity()), (len, len + 5));
            }
        }
    }
    kinds.assert_released();
}

pub fn each_kind_of_memory_is_put_from_got_into_and_a_region(factory: Factory<'_>) {
    let (mut cluster, kinds) = (Cluster::new(factory, 2), Kinds::default());
    for len in [100, 70_001] {
        for (seed, memory) in kinds.all(&vec![0; len]).into_iter().enumerate() {
            let (data, start) = (pattern(seed, len), memory.as_ptr());
            let region = cluster[1].node().register_region(memory, Access::ALL);
            let region = region.expect("register_region");
            for (source, landing) in kinds.all(&data).into_iter().zip(kinds.all(&vec![0; len])) {
                let (from, into) = (source.as_ptr(), landing.as_ptr());
                let (node, peer) = cluster.pair(0, 1);
                let put = node.put(peer, &region.key(), 0, source).expect("put");
                let flush = node.flush(peer).expect("flush");
                let get = node.get(peer, &region.key(), 0, landing).expect("get");
                let [source, _, landing] =
                    [put, flush, get].map(|id| cluster.success(0, id).buffer);
                assert_returned(&source, from);
                assert_returned(&landing, into);
                assert!(*landing == data, "a get gave other bytes");
            }
            let id = cluster[1].node().revoke(region).expect("revoke");
            let memory = cluster.success(1, id).buffer;
            assert_returned(&memory, start);
            assert!(*memory == data, "a region has other bytes");
        }
    }
    kinds.assert_released();
}

pub fn pieces_and_shares_are_in_flight_together(factory: Factory<'_>) {
    const PIECE: usize = 70_000;
    let (mut cluster, data) = (Cluster::new(factory, 3), pattern(1, 3 * PIECE));
    let mut first = Buffer::allocate(data.len()).expect("allocate");
    first.copy_from_slice(&data);
    let mut second = first.split_off(PIECE);
    let mut third = second.split_off(PIECE);
    let sends = [(1, second), (1, third.share()), (2, third.share())].map(|(to, piece)| {
        let (node, peer) = cluster.pair(0, to);
        node.send_owned(peer, TAG, piece).expect("send_owned")
    });
    first.fill(0);
    for (at, piece) in [(1, 1), (1, 2), (2, 2)] {
        cluster.expect(at, 0, &data[piece * PIECE..][..PIECE]);
    }
    let [second, shares @ ..] = sends.map(|id| cluster.success(0, id).buffer);
    let (node, peer) = cluster.pair(0, 1);
    let key = node
        .allocate_region(PIECE, Access::ALL)
        .expect("allocate_region")
        .key();
    let refused = node
        .get(peer, &key, 0, third.share())
        .expect_err("it is shared");
    assert!(matches!(refused.error, Error::ReadOnly));
    drop((shares, refused));
    assert!(first.unsplit(second).is_ok() && first.unsplit(third).is_ok());
    assert!(first[PIECE..] == data[PIECE..]);
}

/// Member 0 sends, puts, gets and receives, and after a few steps one of the two ends it all.
pub fn each_kind_of_memory_comes_back_when_its_operation_is_cut_short(factory: Factory<'_>) {
    const LEN: usize = 600_000;
    let kinds = Kinds::default();
    for (kind, steps, peer_dies) in [0, 1, 2, 3]
        .into_iter()
        .flat_map(|it| [(it, it, true), (it, 3 - it, false)])
    {
        let mut cluster = Cluster::connected([factory(), factory()]);
        let make = || {
            kinds
                .all(&vec![1; LEN])
                .into_iter()
                .nth(kind)
                .expect("there are four")
        };
        let region = cluster[1].node().register_region(make(), Access::ALL);
        let (region, buffers) = (region.expect("register_region"), [(); 4].map(|()| make()));
        let starts = buffers.each_ref().map(|buffer| buffer.as_ptr());
        let [sent, put, got, landing] = buffers;
        cluster[0].heard.buffers.push(landing);
        let (node, peer) = cluster.pair(1, 0);
        node.send_owned(peer, TAG, make()).expect("send_owned");
        let (node, peer) = cluster.pair(0, 1);
        let ids = [
            node.send_owned(peer, TAG, sent).expect("send_owned"),
            node.put(peer, &region.key(), 0, put).expect("put"),
            node.get(peer, &region.key(), 0, got).expect("get"),
        ];
        (0..steps).for_each(|_| cluster.progress());
        match peer_dies {
            true => cluster[1].kill(),
            false => cluster[0].node().abort(peer).expect("abort"),
        }
        for (id, start) in ids.into_iter().zip(starts) {
            assert_eq!(cluster.completion(0, id).buffer.as_ptr(), start);
        }
        let heard = |cluster: &mut Cluster, rank: usize| cluster[rank].heard.lost.len() == 1;
        cluster.until(|cluster| heard(cluster, usize::from(!peer_dies)));
        let heard = &cluster[0].heard;
        let landings = heard.buffers.iter().chain(&heard.landed);
        assert!(
            landings.map(|it| it.as_ptr()).eq([starts[3]]),
            "the landing is gone"
        );
    }
    // A thread may keep memory until it sees that the peer's socket has closed.
    let start = Instant::now();
    while Arc::strong_count(&kinds.0) > 1 && start.elapsed() < PATIENCE {
        std::thread::yield_now();
    }
    kinds.assert_released();
}

pub fn a_header_is_seen_before_the_buffer_is_named(factory: Factory<'_>) {
    let mut cluster = Cluster::of([factory(), factory().param("btl.inbox_limit", "5k")]);
    let [short, announced, fetched] = cluster.kinds();
    let mut expected = Vec::new();
    for (seed, len) in [0, short, announced, fetched, 0, fetched, short]
        .into_iter()
        .enumerate()
    {
        let header = pattern(seed, [1, 0, 24, Node::MAX_HEADER][seed % 4]);
        let payload = Bytes::from(pattern(seed, len));
        cluster.insist(0, 1, |node, peer| {
            Ok(node.send_with_header(peer, TAG, &header, payload.clone())?)
        });
        cluster.send(0, 1, b"none");
        let asked = usize::from(len > short);
        expected.push((asked, header, payload));
    }
    let mut headers = Vec::new();
    for (asked, header, payload) in expected {
        cluster.expect(1, 0, &payload);
        cluster.expect(1, 0, b"none");
        headers.extend(std::iter::repeat_n(header, 1 + asked).filter(|it| !it.is_empty()));
    }
    assert!(cluster[1].heard.headers == headers, "the headers differ");

    let (node, peer) = cluster.pair(0, 1);
    let refused = node.send_with_header(peer, TAG, &[0; Node::MAX_HEADER + 1], vec![1]);
    let error = refused.expect_err("it is too long").error;
    assert!(matches!(error, Error::HeaderTooLarge { len: 4097, .. }));
}

/// Member 1 only reacts: a request has it get, the get has it put, and the put has it reply.
pub fn a_handler_acts_and_completions_return_their_context(factory: Factory<'_>) {
    const LEN: usize = 70_000;
    let mut cluster = Cluster::new(factory, 3);
    let source = cluster[0]
        .node()
        .register_region(pattern(1, LEN), Access::READ);
    let source = source.expect("register_region");
    let copy = cluster[2].node().allocate_region(LEN, Access::WRITE);
    let copy = copy.expect("allocate_region");
    cluster.send(0, 1, &source.key().to_bytes());
    let (peers, copy_key) = (cluster[1].peers.clone(), copy.key());
    let node = cluster.in_thread(1, |mut node| {
        let mut is_done = false;
        while !is_done {
            let driven = node.drive(None, |node, event| match event {
                Event::Message(request) => {
                    let key = crate::RegionKey::from_bytes(request.data()).expect("it is a key");
                    let buffer = Buffer::allocate(LEN).expect("allocate");
                    let mut node = request.operations();
                    node.with_context(7)
                        .get(peers[0], &key, 0, buffer)
                        .expect("get");
                }
                Event::Completed(done) => {
                    let (context, buffer) = (done.context, done.into_buffer().expect("success"));
                    let mut node = node.with_context(context + 1);
                    match context {
                        7 => drop(node.put(peers[2], &copy_key, 0, buffer).expect("put")),
                        8 => drop(node.send_owned(peers[0], TAG, buffer).expect("send_owned")),
                        _ => is_done = context == 9 && buffer.registered().is_some(),
                    }
                }
                _ => {}
            });
            driven.expect("drive");
        }
        node
    });
    cluster[1].give_node(node);
    cluster.expect(0, 1, &pattern(1, LEN));
    assert!(contents(&copy) == pattern(1, LEN));
}

pub fn operations_are_waited_for_while_other_events_go_on(factory: Factory<'_>) {
    let mut cluster = Cluster::connected([factory(), factory()]);
    let region = cluster[1]
        .node()
        .register_region(pattern(1, 64), Access::READ);
    let (region, soon) = (region.expect("register_region"), Duration::from_millis(5));
    let (node, peer) = cluster.pair(0, 1);
    let sent = node.send_owned(peer, TAG, vec![1]).expect("send_owned");
    let gets = [8, 0].map(|at| node.get(peer, &region.key(), at, vec![0; 8]).expect("get"));
    let ids = [gets[1], sent, gets[0]];
    let early = node.wait_for_all(&ids, soon, |event| panic!("{event:?}"));
    assert!(matches!(early, Err(Error::TimedOut { .. })), "{early:?}");

    cluster[0].busy = true;
    cluster.send(1, 0, b"meanwhile");
    let (node, completions, others) = cluster.in_thread(0, |mut node| {
        let mut others = 0;
        let completions = node.wait_for_all(&ids, None, |_| others += 1);
        let again = node.wait_for(sent, None, |_| others += 1);
        assert!(matches!(again, Err(Error::NotInFlight)), "{again:?}");
        (node, completions.expect("wait_for_all"), others)
    });
    cluster[0].give_node(node);
    let buffers = completions
        .into_iter()
        .map(|it| it.into_buffer().expect("success").into_vec());
    assert!(buffers.eq([&pattern(1, 64)[..8], &[1], &pattern(1, 64)[8..16]]));
    assert_eq!(others, 1);
}
