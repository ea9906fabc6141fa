//! A service and its client, whose control sockets are real.

use btl::service::{Client, Service};
use btl::shared::{Delivery, SharedNode};
use btl::{Access, Node};
use btl_openib::OpenIbOver;
use btl_openib::verbs::sim::{Fabric, Profile};

use crate::job::{TAG, pattern};

#[test]
fn a_client_uses_every_rail_and_leaves_cleanly() {
    for profile in [Profile::mlx5(), Profile::irdma(), Profile::bnxt_re()] {
        let fabric = Fabric::new(1).with_descriptors();
        let [server, client] = [(); 2].map(|()| {
            let device = |index| Profile {
                name: format!("sim{index}"),
                ..profile.clone()
            };
            let verbs = fabric.host_with((0..2).map(device).collect());
            let builder = Node::builder().with(OpenIbOver {
                verbs,
                sim_sockets: None,
            });
            let builder = builder.param("openib.control_if_include", "lo");
            SharedNode::new(builder.open().unwrap()).unwrap()
        });
        let address = server.listen("127.0.0.1:0", Service::new("key")).unwrap();
        let to_server = client.connect_to(address, Client::new("key")).unwrap();
        let sides = [
            (&server, server.accept_client().unwrap().0),
            (&client, to_server),
        ];
        for [(near, to_far), (far, _)] in [sides, [sides[1], sides[0]]] {
            let region = far.allocate_region(4 << 20, Access::ALL).unwrap();
            for len in [8, 5000, 4 << 20] {
                let (sent, key) = (pattern(len, len), region.key());
                near.send_owned(to_far, TAG, sent.clone()).unwrap();
                assert!(matches!(far.recv(), Ok(Delivery::Message { data, .. }) if data == sent));
                near.put(to_far, &key, 0, sent.clone()).unwrap();
                assert!(near.get(to_far, &key, 0, vec![0; len]).unwrap() == sent);
            }
        }
        client.close().unwrap();
        assert!(matches!(server.recv(), Ok(Delivery::Left(_))));
        server.close().unwrap();
        assert_eq!(fabric.violations(), [""; 0]);
    }
}
