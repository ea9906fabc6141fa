//! One open port with everything a check needs, on any provider.

use std::time::{Duration, Instant};

use btl::params::Params;
use btl_openib::ports::{self, Device, Port};
use btl_openib::verbs::*;

pub const MEMORY: usize = 64 << 10;
pub const CAPS: QpCaps = QpCaps {
    send_depth: 64,
    recv_depth: 64,
    inline: 64,
};

pub fn all_access() -> Access {
    Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC
}

/// Polls until `attempt` has something. The limit is a watchdog, far above any honest wait.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(
            start.elapsed() < Duration::from_secs(30),
            "it never happened"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}

pub fn readable(object: &impl Pollable) -> bool {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let fd = object.fd().expect("a descriptor");
    poll(
        &mut [PollFd::new(&fd, PollFlags::IN)],
        Some(&Timespec::default()),
    )
    .unwrap()
        == 1
}

pub struct Rig<V: Verbs> {
    pub verbs: V,
    pub device: Device<V>,
    pub port: Port,
    pub pd: V::Pd,
    pub channel: V::Channel,
    pub send_cq: V::Cq,
    pub recv_cq: V::Cq,
    pub mr: V::Mr,
    /// Leaked, so that it outlives the device's use of it however a check ends.
    pub memory: *mut u8,
}

impl<V: Verbs> Rig<V> {
    pub fn new(verbs: V) -> Self {
        let mut selection = ports::survey(&verbs, &Params::default()).unwrap();
        assert!(
            !selection.ports.is_empty(),
            "no usable RDMA port: {:?}",
            selection.skipped
        );
        let (device, port) = (selection.devices.remove(0), selection.ports.remove(0));
        let pd = verbs.alloc_pd(&device.context).unwrap();
        let channel = verbs.create_channel(&device.context).unwrap();
        let [send_cq, recv_cq] =
            [0, 1].map(|tag| verbs.create_cq(&channel, 255, CqTag(tag)).unwrap());
        let memory = vec![0u64; MEMORY / 8].leak().as_mut_ptr().cast();
        // SAFETY: the memory is never freed, and only reached through raw pointers.
        let mr = unsafe { verbs.register(&pd, memory, MEMORY, all_access()) }.unwrap();
        Self {
            verbs,
            device,
            port,
            pd,
            channel,
            send_cq,
            recv_cq,
            mr,
            memory,
        }
    }

    fn loopback(&self) -> ports::PortPair {
        ports::pair([&self.port], std::slice::from_ref(&self.port.address)).unwrap()[0]
    }

    /// The way from the port to itself.
    pub fn path(&self) -> Path {
        self.loopback().path(&self.port, 0, None)
    }

    pub fn spec(&self) -> QpSpec<'_, V::Cq, V::Srq> {
        QpSpec {
            send_cq: &self.send_cq,
            recv_cq: &self.recv_cq,
            srq: None,
            caps: CAPS,
        }
    }

    pub fn qp(&self, spec: QpSpec<'_, V::Cq, V::Srq>) -> V::Qp {
        let qp = self.verbs.create_qp(&self.pd, spec).unwrap();
        let init = Transition::Init {
            port: self.port.number,
            pkey_index: self.loopback().pkey_index(&self.port),
            access: all_access(),
        };
        self.verbs.modify_qp(&qp, &init).unwrap();
        qp
    }

    pub fn ready(
        &self,
        qp: &V::Qp,
        path: Path,
        remote: QpNumber,
        [recv_psn, send_psn]: [Psn; 2],
        rnr_retry: u8,
    ) {
        for transition in [
            Transition::ReadyToReceive {
                path,
                remote,
                psn: recv_psn,
                reads_in: 1,
                min_rnr_timer: 12,
            },
            Transition::ReadyToSend {
                psn: send_psn,
                timeout: 16,
                retry_count: 6,
                rnr_retry,
                reads_out: 1,
            },
        ] {
            self.verbs.modify_qp(qp, &transition).unwrap();
        }
    }

    /// A sender and a receiver made from `receiver`, joined through the port.
    pub fn pair_with(&self, receiver: QpSpec<'_, V::Cq, V::Srq>, rnr_retry: u8) -> (V::Qp, V::Qp) {
        let (a, b) = (self.qp(self.spec()), self.qp(receiver));
        let path = self.path();
        self.ready(&a, path, b.number(), [Psn(1), Psn(2)], rnr_retry);
        self.ready(&b, path, a.number(), [Psn(2), Psn(1)], rnr_retry);
        (a, b)
    }

    pub fn pair(&self) -> (V::Qp, V::Qp) {
        self.pair_with(self.spec(), 7)
    }

    pub fn piece(&self, offset: usize, len: u32) -> Piece {
        Piece::new(self.memory.wrapping_add(offset), len, self.mr.local_key())
    }

    pub fn remote(&self, offset: usize) -> Remote {
        Remote {
            address: self.piece(offset, 0).address,
            key: self.mr.remote_key(),
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> Piece {
        assert!(offset + bytes.len() <= MEMORY);
        // SAFETY: the range is inside the memory.
        unsafe {
            self.memory
                .add(offset)
                .copy_from(bytes.as_ptr(), bytes.len())
        };
        self.piece(offset, bytes.len() as u32)
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= MEMORY);
        // SAFETY: the range is inside the memory, and checks read only what has completed.
        unsafe { std::slice::from_raw_parts(self.memory.add(offset), len) }.to_vec()
    }

    pub fn send(&self, qp: &V::Qp, requests: &[SendRequest]) -> PostResult {
        // SAFETY: checks name only the leaked memory, or pass live data inline.
        unsafe { self.verbs.post_send(qp, requests) }
    }

    /// Receives of `len` bytes each, laid end to end in the upper half of the memory.
    pub fn receives(&self, count: usize, len: u32) -> Vec<RecvRequest> {
        let buffer = |index: usize| self.piece(MEMORY / 2 + index * len as usize, len);
        (0..count)
            .map(|index| RecvRequest {
                id: WorkId(index as u64),
                buffer: buffer(index),
            })
            .collect()
    }

    pub fn receive(&self, qp: &V::Qp, count: usize, len: u32) -> PostResult {
        // SAFETY: the buffers are in the leaked memory.
        unsafe { self.verbs.post_recv(qp, &self.receives(count, len)) }
    }

    pub fn poll(&self, cq: &V::Cq) -> Vec<Completion> {
        let mut out = [Completion::default(); 100];
        let count = self.verbs.poll_cq(cq, &mut out).unwrap();
        assert!(count <= POLL_BATCH);
        out[..count].to_vec()
    }

    #[track_caller]
    pub fn collect(&self, cq: &V::Cq, count: usize) -> Vec<Completion> {
        let mut all = Vec::new();
        eventually(|| {
            all.extend(self.poll(cq));
            (all.len() >= count).then_some(())
        });
        assert_eq!(all.len(), count, "{all:?}");
        all
    }

    /// Posts one signalled request and waits for it.
    #[track_caller]
    pub fn run(&self, qp: &V::Qp, operation: Operation, local: Piece) -> Status {
        self.send(qp, &[request(0, operation, local)]).unwrap();
        self.collect(&self.send_cq, 1)[0].status
    }

    #[track_caller]
    pub fn await_event(&self, wanted: AsyncEvent) {
        eventually(|| {
            self.verbs
                .next_async_event(&self.device.context)
                .unwrap()
                .filter(|event| *event == wanted)
        });
    }
}

pub fn request(id: u64, operation: Operation, local: Piece) -> SendRequest {
    SendRequest {
        id: WorkId(id),
        operation,
        local,
        signalled: true,
        ..SendRequest::default()
    }
}

pub fn unsignalled(id: u64, operation: Operation, local: Piece) -> SendRequest {
    SendRequest {
        signalled: false,
        ..request(id, operation, local)
    }
}
