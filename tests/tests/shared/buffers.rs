//! Registered buffers, headers and the owner's calls, from the handles.

use std::time::Duration;

use btl::shared::Delivery;
use btl::{Access, Buffer, Error};

use crate::{TAG, data, pair};

const LEN: usize = 300_000;

crate::on_each_transport!(
    a_buffer_is_sent_landed_in_put_from_and_got_into,
    an_owner_waits_for_a_word_to_change,
);

fn a_buffer_is_sent_landed_in_put_from_and_got_into(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    let mut ours = Buffer::allocate(4 * LEN).unwrap();
    let [small, large] = [16, 2 * LEN].map(|len| ours.split_off(ours.len() - len));
    ours.resize(LEN);
    ours.fill(1);
    let (start, landing) = (ours.as_ptr(), large.as_ptr());
    [small, large]
        .into_iter()
        .for_each(|it| b.provide(it).unwrap());

    let ours = a.send_with_header(to_b, TAG, b"name", ours).unwrap();
    let Delivery::Landed { header, buffer, .. } = b.recv().unwrap() else {
        panic!("the message has not landed in the buffer");
    };
    assert!(header == b"name" && buffer.as_ptr() == landing && *buffer == *ours);
    let mut ours = a.send_owned(to_b, TAG, ours).unwrap();
    assert!(data(b.recv().unwrap()) == *ours);

    let region = b.register_region(buffer, Access::ALL).unwrap();
    ours.fill(2);
    let mut ours = a.put(to_b, &region.key(), 0, ours).unwrap();
    ours.fill(0);
    let ours = a.get(to_b, &region.key(), 0, ours).unwrap();
    let theirs = b.revoke_within(region, btl_tests::PATIENCE).unwrap();
    assert_eq!((ours.as_ptr(), theirs.as_ptr()), (start, landing));
    assert!(*ours == [2; LEN] && *theirs == *ours);
}

fn an_owner_waits_for_a_word_to_change(transport: &str) {
    let [(a, to_b), (b, _)] = pair(transport);
    let region = b.allocate_region(8, Access::ALL).unwrap();
    let hasty = b.with_timeout(Duration::from_millis(5));
    assert!(matches!(
        hasty.wait_for_change(&region, 0, 0),
        Err(Error::TimedOut { .. })
    ));
    std::thread::scope(|threads| {
        threads.spawn(|| a.fetch_add(to_b, &region.key(), 0, 4).unwrap());
        assert_eq!(b.wait_for_change(&region, 0, 0).unwrap(), 4);
    });
    b.close().unwrap();
    assert!(matches!(
        b.wait_for_change(&region, 0, 4),
        Err(Error::Closed)
    ));
}

#[cfg(feature = "tokio")]
#[tokio::test(flavor = "multi_thread")]
async fn tasks_do_the_same() {
    let _watchdog = btl_tests::Watchdog::start();
    let nodes = crate::plain_pair(crate::builder("sm"), crate::builder("sm"));
    let [(a, to_b), (b, _)] =
        nodes.map(|(node, peer)| (btl::shared::AsyncNode::new(node).unwrap(), peer));
    let region = b.allocate_region(LEN, Access::ALL).unwrap();
    b.provide(Buffer::allocate(LEN).unwrap()).unwrap();
    let key = region.key();
    let client = tokio::spawn(async move {
        let ours = a
            .send_owned(to_b, TAG, Buffer::register(vec![1; LEN]))
            .await?;
        let ours = a.put(to_b, &key, 0, ours).await?;
        a.get(to_b, &key, 0, ours).await
    });
    assert!(matches!(b.recv().await, Ok(Delivery::Landed { buffer, .. }) if *buffer == [1; LEN]));
    assert_ne!(b.wait_for_change(&region, 0, 0).await.unwrap(), 0);
    assert!(client.await.unwrap().unwrap().registered().is_some());
}
