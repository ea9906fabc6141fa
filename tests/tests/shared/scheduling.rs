//! How an async node shares its runtime, and how often it has tasks polled.

use std::future::poll_fn;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Waker};

use btl::shared::AsyncNode;
use btl::{Access, Peer};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::task::{JoinSet, yield_now};

use crate::{TAG, builder, data, plain_pair, share};

crate::on_each_transport!(
    each_of_many_tasks_is_polled_a_few_times,
    a_future_that_nobody_polls_holds_up_no_other,
    a_stream_that_is_always_ready_lets_other_tasks_run,
    a_task_that_waits_lets_other_tasks_run,
);

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_io()
        .build();
    runtime.unwrap().block_on(test);
}

fn pair(transport: &str) -> [(AsyncNode, Peer); 2] {
    let pair = plain_pair(builder(transport), builder(transport));
    pair.map(|(node, peer)| (AsyncNode::new(node).unwrap(), peer))
}

/// Polls it for a caller that never comes back.
fn is_pending(future: &mut (impl Future + Unpin)) -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    std::pin::Pin::new(future).poll(cx).is_pending()
}

/// If every event woke every task, it would be hundreds of times each.
fn each_of_many_tasks_is_polled_a_few_times(transport: &str) {
    const TASKS: usize = 1500;
    for work in ["recv", "send", "get", "write", "accept"] {
        run(async {
            let ([(a, to_b), (b, to_a)], polls) = (pair(transport), Arc::new(AtomicUsize::new(0)));
            let region = b.register_region(vec![0; 8], Access::READ).unwrap();
            let (key, mut tasks) = (region.key(), JoinSet::new());
            for _ in 0..TASKS {
                let (a, b, polls) = (a.clone(), b.clone(), Arc::clone(&polls));
                let mut task = Box::pin(async move {
                    match work {
                        "recv" => drop(b.recv().await.unwrap()),
                        "send" => a.send(to_b, TAG, &[0; 20_000]).await.unwrap(),
                        "get" => drop(a.get(to_b, &key, 0, vec![0; 8]).await.unwrap()),
                        "write" => a.stream(to_b, 0).unwrap().write_all(b"x").await.unwrap(),
                        _ => drop(b.accept_stream(0).await.unwrap()),
                    }
                });
                tasks.spawn(poll_fn(move |cx| {
                    polls.fetch_add(1, Relaxed);
                    task.as_mut().poll(cx)
                }));
            }
            while polls.load(Relaxed) < TASKS {
                yield_now().await;
            }
            for _ in 0..TASKS {
                match work {
                    "recv" => a.send(to_b, TAG, b"x").await.unwrap(),
                    "send" => drop(b.recv().await.unwrap()),
                    "write" => {
                        assert_eq!(b.stream(to_a, 0).unwrap().read_u8().await.unwrap(), b'x')
                    }
                    "accept" => drop(a.stream(to_b, 0).unwrap()),
                    _ => {}
                }
                if matches!(work, "recv" | "accept") {
                    tasks.join_next().await.unwrap().unwrap();
                }
            }
            tasks.join_all().await;
            let polls = polls.load(Relaxed);
            assert!(polls <= 6 * TASKS, "{work}: {polls} polls");
        });
    }
}

/// As in the body of a `select!` whose other branch is a pinned future.
fn a_future_that_nobody_polls_holds_up_no_other(transport: &str) {
    run(async {
        let [(a, to_b), (b, _)] = pair(transport);
        let mut stale: Vec<_> = (0..3).map(|_| Box::pin(b.recv())).collect();
        assert!(stale.iter_mut().all(is_pending));
        let (received, sent) = tokio::join!(b.recv(), a.send(to_b, TAG, b"one"));
        assert!(data(received.unwrap()) == b"one" && sent.is_ok());
        drop(stale);

        let mut accepted = 0;
        let _stale = loop {
            let mut sending = Box::pin(a.send(to_b, TAG, &[0; 20_000]));
            // A full budget would be taken for a full queue.
            yield_now().await;
            if is_pending(&mut sending) {
                break sending;
            }
            accepted += 1;
        };
        let receiving = async {
            for _ in 0..=accepted {
                b.recv().await.unwrap();
            }
        };
        tokio::join!(a.send(to_b, TAG, &[0; 20_000]), receiving)
            .0
            .unwrap();
    });
}

fn a_stream_that_is_always_ready_lets_other_tasks_run(transport: &str) {
    let [(a, to_b), b] = plain_pair(builder(transport), builder(transport));
    let (b, to_a) = share(b);
    let mut far = b.stream(to_a, 0).unwrap();
    let writer = std::thread::spawn(move || far.write_all(&[b'\n'; 4000]).unwrap());
    run(async {
        let mut near = AsyncNode::new(a).unwrap().stream(to_b, 0).unwrap();
        // It was written as one frame, or behind the first.
        near.fill_buf().await.unwrap();
        writer.join().unwrap();
        for borrows in [false, true] {
            let other = tokio::spawn(async {});
            for _ in 0..1000 {
                match borrows {
                    true => assert_eq!(near.read_line(&mut String::new()).await.unwrap(), 1),
                    false => assert_eq!(near.read_u8().await.unwrap(), b'\n'),
                }
            }
            assert!(other.is_finished());
        }
    });
}

/// With no end to the spinning, the answer comes only if the spinner lets the other node run.
fn a_task_that_waits_lets_other_tasks_run(transport: &str) {
    run(async {
        let spinning = || builder(transport).param("btl.spin_time", "3600s");
        let nodes = plain_pair(spinning(), spinning());
        let [(a, to_b), (b, to_a)] =
            nodes.map(|(node, peer)| (AsyncNode::new(node).unwrap(), peer));
        let echo = tokio::spawn(async move {
            for _ in 0..300 {
                b.send(to_a, TAG, &data(b.recv().await.unwrap()))
                    .await
                    .unwrap();
            }
        });
        for number in 0..300u16 {
            a.send(to_b, TAG, &number.to_le_bytes()).await.unwrap();
            assert_eq!(data(a.recv().await.unwrap()), number.to_le_bytes());
        }
        echo.await.unwrap();
    });
}
