use std::net::SocketAddr;
use std::time::Duration;

use btl_openib::verbs::CmEventKind::*;
use btl_openib::verbs::*;

use super::rig::*;

const LISTENER: CmToken = CmToken(1);
const CALLER: CmToken = CmToken(2);
const TIMEOUT: Duration = Duration::from_secs(10);

struct Cm<'a, V: Verbs> {
    rig: &'a Rig<V>,
    channel: V::CmChannel,
}

impl<'a, V: Verbs> Cm<'a, V> {
    fn new(rig: &'a Rig<V>) -> Self {
        Self {
            rig,
            channel: rig.verbs.cm_channel().unwrap(),
        }
    }

    #[track_caller]
    fn next(&self, token: CmToken) -> CmEventKind<V::CmId> {
        eventually(|| readable(&self.channel).then_some(()));
        let event = eventually(|| self.rig.verbs.cm_next_event(&self.channel).unwrap());
        assert_eq!(event.token, token);
        event.kind
    }

    fn listen(&self) -> (V::CmId, SocketAddr) {
        let id = self
            .rig
            .verbs
            .cm_create_id(&self.channel, LISTENER)
            .unwrap();
        let address = self
            .rig
            .verbs
            .cm_listen(&id, SocketAddr::new(self.rig.port.ip().unwrap(), 0), 8)
            .unwrap();
        (id, address)
    }

    fn call(&self, address: SocketAddr, qp: &V::Qp) -> V::CmId {
        let verbs = &self.rig.verbs;
        let id = verbs.cm_create_id(&self.channel, CALLER).unwrap();
        verbs
            .cm_resolve_address(
                &id,
                Some(SocketAddr::new(address.ip(), 0)),
                address,
                TIMEOUT,
            )
            .unwrap();
        assert!(matches!(self.next(CALLER), AddressResolved));
        verbs.cm_resolve_route(&id, TIMEOUT).unwrap();
        assert!(matches!(self.next(CALLER), RouteResolved));
        verbs
            .cm_connect(
                &id,
                &CmOffer {
                    qp: qp.number(),
                    data: &[1; CM_REQUEST_DATA],
                },
            )
            .unwrap();
        id
    }

    fn take_request(&self) -> V::CmId {
        let ConnectRequest { id, data } = self.next(LISTENER) else {
            panic!("expected a request")
        };
        assert_eq!(data, [1; CM_REQUEST_DATA]);
        id
    }

    fn ready(&self, id: &V::CmId, qp: &V::Qp, other: &V::Qp) {
        let route = self.rig.verbs.cm_route(id).unwrap();
        assert_eq!(
            (&route.device, route.remote),
            (&self.rig.device.info.name, other.number())
        );
        self.rig.ready(
            qp,
            route.path,
            route.remote,
            [route.recv_psn, route.send_psn],
            7,
        );
    }
}

pub fn connects_carries_data_and_disconnects<V: Verbs>(rig: Rig<V>) {
    let (server, client, verbs) = (Cm::new(&rig), Cm::new(&rig), &rig.verbs);
    let (_listener, address) = server.listen();
    // The listener serves one request after another.
    for _ in 0..2 {
        let (a, b) = (rig.qp(rig.spec()), rig.qp(rig.spec()));
        let caller = client.call(address, &a);
        let callee = server.take_request();
        server.ready(&callee, &b, &a);
        verbs
            .cm_accept(
                &callee,
                &CmOffer {
                    qp: b.number(),
                    data: b"yes",
                },
            )
            .unwrap();
        let ConnectResponse { data } = client.next(CALLER) else {
            panic!("expected a response")
        };
        assert_eq!((&data[..4], data.len()), (&b"yes\0"[..], CM_ACCEPT_DATA));
        client.ready(&caller, &a, &b);
        verbs.cm_establish(&caller).unwrap();
        assert!(matches!(server.next(LISTENER), Established));

        for (from, to) in [(&a, &b), (&b, &a)] {
            rig.receive(to, 1, 8).unwrap();
            assert_eq!(
                rig.run(from, Operation::Send, rig.piece(0, 8)),
                Status::Success
            );
            assert_eq!(rig.collect(&rig.recv_cq, 1)[0].qp, to.number());
        }

        drop(caller);
        assert!(matches!(server.next(LISTENER), Disconnected));
    }
}

pub fn refusals_say_who_refused<V: Verbs>(rig: Rig<V>) {
    let (server, client) = (Cm::new(&rig), Cm::new(&rig));
    let (listener, address) = server.listen();
    let qps = [(); 2].map(|()| rig.qp(rig.spec()));

    let _dropped = client.call(address, &qps[0]);
    drop(server.take_request());
    assert!(matches!(
        client.next(CALLER),
        Rejected {
            reason: Rejection::ByPeer,
            ..
        }
    ));

    drop(listener);
    let _late = client.call(address, &qps[1]);
    assert!(matches!(
        client.next(CALLER),
        Rejected {
            reason: Rejection::NoListener,
            ..
        }
    ));
}

pub fn misuse_is_an_error<V: Verbs>(rig: Rig<V>) {
    let (cm, verbs) = (Cm::new(&rig), &rig.verbs);
    let (_listener, address) = cm.listen();
    let id = verbs.cm_create_id(&cm.channel, CALLER).unwrap();
    let offer = CmOffer {
        qp: QpNumber(99),
        data: &[],
    };
    assert!(verbs.cm_connect(&id, &offer).is_err());
    assert!(verbs.cm_accept(&id, &offer).is_err());
    assert!(verbs.cm_route(&id).is_err());
    assert_eq!(
        verbs.cm_listen(&id, address, 8).unwrap_err().errno(),
        libc::EADDRINUSE
    );
    assert!(verbs.cm_next_event(&cm.channel).unwrap().is_none());
}
