//! `AsyncNode` and `AsyncStream`. Both nodes share one thread, so a call that blocked would hang.

use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Poll, Waker};

use btl::shared::{AsyncNode, Delivery};
use btl::snapshot::{Awaited, OperationKind};
use btl::{Access, Error, Peer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::yield_now;

use crate::stopping::with_hung_peer;
use crate::{TAG, await_sleep, builder, data, mixed, pattern, plain_pair, share};

crate::on_each_transport!(
    tasks_flood_each_other,
    cancelled_sends_and_receives_lose_and_repeat_nothing,
    a_cancelled_get_harms_nothing,
    an_echo_survives_half_close,
    dropping_the_last_handle_delivers,
    no_wake_up_is_lost_between_worker_threads,
    a_task_that_panics_in_mid_stream_is_lost,
    a_panic_in_main_is_a_failure_of_the_node_that_a_task_holds,
    calls_take_a_timeout_and_an_abort_ends_them,
    a_snapshot_shows_a_write_that_came_before_the_connection,
);

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn pair(transport: &str) -> [(AsyncNode, Peer); 2] {
    plain_pair(builder(transport), builder(transport))
        .map(|(node, peer)| (AsyncNode::new(node).unwrap(), peer))
}

/// Polls a future once and drops it.
fn once<T>(future: impl Future<Output = T>) -> Poll<T> {
    pin!(future).poll(&mut Context::from_waker(Waker::noop()))
}

fn a_task_that_panics_in_mid_stream_is_lost(transport: &str) {
    runtime().block_on(async {
        let [(worker, to_boss), (boss, to_worker)] = pair(transport);
        let mut stream = boss.stream(to_worker, 0).unwrap();
        let work = tokio::spawn(async move {
            let mut stream = worker.stream(to_boss, 0).unwrap();
            stream.write_all(b"first half").await.unwrap();
            stream.read_u8().await.unwrap();
            std::panic::resume_unwind(Box::new(()))
        });
        stream.read_exact(&mut [0; 10]).await.unwrap();
        stream.write_u8(1).await.unwrap();
        let error = stream.read_to_end(&mut Vec::new()).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
        assert!(matches!(boss.recv().await, Ok(Delivery::Lost { .. })));
        assert!(work.await.is_err());
    });
}

fn a_panic_in_main_is_a_failure_of_the_node_that_a_task_holds(transport: &str) {
    let [(worker, to_boss), boss] = plain_pair(builder(transport), builder(transport));
    let (boss, to_worker) = share(boss);
    let main = std::thread::spawn(move || {
        let runtime = Builder::new_multi_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let (worker, (written, is_written)) =
                (AsyncNode::new(worker).unwrap(), mpsc::channel());
            tokio::spawn(async move {
                let mut stream = worker.stream(to_boss, 0).unwrap();
                stream.write_all(b"first half").await.unwrap();
                written.send(()).unwrap();
                std::future::pending::<()>().await;
            });
            is_written.recv().unwrap();
            panic!("a bug in main");
        })
    });
    let error = std::io::read_to_string(boss.stream(to_worker, 0).unwrap()).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    assert!(matches!(boss.recv(), Ok(Delivery::Lost { .. })));
    assert!(main.join().is_err());
}

fn calls_take_a_timeout_and_an_abort_ends_them(transport: &str) {
    runtime().block_on(async {
        let (node, peer, _hung) = with_hung_peer(transport, |it| AsyncNode::new(it).unwrap());
        let hasty = node.with_timeout(std::time::Duration::from_millis(20));
        assert!(matches!(hasty.recv().await, Err(Error::TimedOut { .. })));
        let sent = hasty.send_owned(peer, TAG, vec![0; 64 << 20]).await;
        assert!(matches!(sent, Err(Error::TimedOut { .. })));
        let abort = async { node.abort(peer).unwrap() };
        let (sent, ()) = tokio::join!(biased; node.send_owned(peer, TAG, vec![0; 1 << 20]), abort);
        assert!(matches!(sent, Err(Error::Aborted { .. })), "{sent:?}");
        hasty.close().await.unwrap();
    });
}

fn tasks_flood_each_other(transport: &str) {
    runtime().block_on(async {
        let nodes = pair(transport);
        let mut tasks = tokio::task::JoinSet::new();
        for (node, peer) in nodes.clone() {
            let receiver = node.clone();
            tasks.spawn(async move {
                for index in 0..200 {
                    node.send(peer, TAG, &mixed(index)).await.unwrap();
                }
            });
            tasks.spawn(async move {
                for index in 0..200 {
                    assert!(data(receiver.recv().await.unwrap()) == mixed(index));
                }
            });
        }
        tasks.join_all().await;
        let (a, b) = tokio::join!(nodes[0].0.close(), nodes[1].0.close());
        a.and(b).unwrap();
    });
}

fn cancelled_sends_and_receives_lose_and_repeat_nothing(transport: &str) {
    runtime().block_on(async {
        let [(a, to_b), (b, _)] = pair(transport);
        let (mut sent, mut received, mut cancelled) = (0, 0, [0, 0]);
        while received < 120 {
            while sent < 120 {
                let Poll::Ready(result) = once(a.send(to_b, TAG, &mixed(sent))) else {
                    cancelled[0] += 1;
                    break;
                };
                result.unwrap();
                sent += 1;
            }
            match once(b.recv()) {
                Poll::Ready(delivery) => {
                    assert!(
                        data(delivery.unwrap()) == mixed(received),
                        "message {received}"
                    );
                    received += 1;
                }
                Poll::Pending => cancelled[1] += 1,
            }
            yield_now().await;
        }
        assert!(!cancelled.contains(&0));
        a.close().await.unwrap();
        assert!(matches!(b.recv().await.unwrap(), Delivery::Left(_)));
    });
}

fn a_cancelled_get_harms_nothing(transport: &str) {
    runtime().block_on(async {
        let [(a, to_b), (b, _)] = pair(transport);
        // A get from mapped memory would be over before it could be cancelled.
        let region = b.register_region(vec![0; 500_008], Access::ALL).unwrap();
        let key = region.key();
        a.put(to_b, &key, 8, pattern(5, 500_000)).await.unwrap();
        for _ in 0..20 {
            assert!(once(a.get(to_b, &key, 8, vec![0; 500_000])).is_pending());
        }
        assert!(a.get(to_b, &key, 8, vec![0; 500_000]).await.unwrap() == pattern(5, 500_000));
        assert_eq!(a.fetch_add(to_b, &key, 0, 2).await.unwrap(), 0);
        assert_eq!(a.compare_swap(to_b, &key, 0, 2, 9).await.unwrap(), 2);
        b.revoke(region).await.unwrap();
        a.del_procs(&[to_b]).await.unwrap();
    });
}

fn a_snapshot_shows_a_write_that_came_before_the_connection(transport: &str) {
    runtime().block_on(async {
        let [(a, to_b), _b] = pair(transport);
        let mut stream = a.stream(to_b, 0).unwrap();
        assert!(once(stream.write(b"early")).is_pending());
        let oldest = || a.snapshot().unwrap().peers[0].oldest.unwrap();
        assert_eq!((oldest().kind, oldest().bytes), (OperationKind::Write, 5));
        while oldest().waits_for != Awaited::StreamEnd {
            yield_now().await;
        }
    });
}

/// The far end is a blocking stream.
fn an_echo_survives_half_close(transport: &str) {
    let [(a, to_b), b] = plain_pair(builder(transport), builder(transport));
    let (b, to_a) = share(b);
    let far = b.stream(to_a, 0).unwrap();
    let echo = std::thread::spawn(move || std::io::copy(&mut &far, &mut &far).unwrap());
    runtime().block_on(async {
        let near = AsyncNode::new(a).unwrap().stream(to_b, 0).unwrap();
        let (mut reader, mut writer) = tokio::io::split(near);
        let (sent, mut echoed) = (pattern(1, 3_000_001), Vec::new());
        let writing = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
        tokio::try_join!(writing, reader.read_to_end(&mut echoed)).unwrap();
        assert!(echoed == sent);
    });
    assert_eq!(echo.join().unwrap(), 3_000_001);
}

fn dropping_the_last_handle_delivers(transport: &str) {
    runtime().block_on(async {
        let [(a, to_b), (b, _)] = pair(transport);
        a.send(to_b, TAG, &pattern(0, 3 << 20)).await.unwrap();
        drop(a);
        assert!(data(b.recv().await.unwrap()) == pattern(0, 3 << 20));
        assert!(matches!(b.recv().await.unwrap(), Delivery::Left(_)));
    });
}

fn no_wake_up_is_lost_between_worker_threads(transport: &str) {
    let name = format!("pong-{transport}");
    let runtime = Builder::new_multi_thread()
        .worker_threads(3)
        .thread_name(&name)
        .enable_io()
        .build()
        .unwrap();
    runtime.block_on(async {
        let [(a, to_b), (b, to_a)] = pair(transport);
        let echo = tokio::spawn(async move {
            while let Delivery::Message { data, .. } = b.recv().await.unwrap() {
                b.send_owned(to_a, TAG, data).await.unwrap();
            }
        });
        for round in 0..2000u32 {
            a.send(to_b, TAG, &round.to_le_bytes()).await.unwrap();
            assert_eq!(data(a.recv().await.unwrap()), round.to_le_bytes());
        }
        // Two drivers and a pending receive, and no busy loop.
        await_sleep(&name);
        a.close().await.unwrap();
        echo.await.unwrap();
    });
}

#[test]
fn a_node_needs_a_runtime_and_ends_with_it() {
    let _watchdog = btl_tests::Watchdog::start();
    let error = AsyncNode::new(builder("loopback").open().unwrap()).unwrap_err();
    assert!(matches!(error, Error::System { .. }), "{error}");

    let [(a, to_b), _b] = runtime().block_on(async { pair("loopback") });
    runtime().block_on(async {
        assert!(matches!(a.recv().await, Err(Error::Closed)));
        assert!(matches!(a.send(to_b, TAG, b"").await, Err(Error::Closed)));
    });
}
