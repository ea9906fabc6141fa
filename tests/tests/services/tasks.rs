//! Services on tokio.

use std::time::Duration;

use btl::Bytes;
use btl::service::{Client, Service};
use btl::shared::AsyncNode;
use btl_tests::Watchdog;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, client, server};
use hyper_util::rt::TokioIo;
use tokio::task::{JoinSet, yield_now};

use crate::checks::{KEY, builder};

fn open(transport: &str) -> AsyncNode {
    AsyncNode::new(builder(transport).open().unwrap()).unwrap()
}

async fn serve_echo(node: AsyncNode) {
    while let Ok(stream) = node.accept_stream(0).await {
        let echo = |request: Request<Incoming>| async {
            hyper::Result::Ok(Response::new(request.into_body()))
        };
        let http = server::conn::http1::Builder::new();
        tokio::spawn(http.serve_connection(TokioIo::new(stream), hyper::service::service_fn(echo)));
    }
}

async fn hyper_serves_many_clients(transport: &'static str) {
    let _watchdog = Watchdog::start();
    let server = open(transport);
    let address = server
        .listen("localhost:0", Service::new(KEY))
        .await
        .unwrap();
    tokio::spawn(serve_echo(server.clone()));
    let visit = move |number: u8| async move {
        let node = open(transport);
        let peer = node.connect_to(address, Client::new(KEY)).await.unwrap();
        let stream = TokioIo::new(node.stream(peer, 0).unwrap());
        let (mut sender, connection) = client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        for len in [0, 64, 70_000, 3_000_000] {
            let body = Bytes::from_iter((0..len).map(|at| (at % 251) as u8 ^ number));
            sender.ready().await.unwrap();
            let response = sender
                .send_request(Request::new(Full::new(body.clone())))
                .await;
            assert!(
                response
                    .unwrap()
                    .into_body()
                    .collect()
                    .await
                    .unwrap()
                    .to_bytes()
                    == body
            );
        }
        node.close().await.unwrap();
    };
    JoinSet::from_iter((0..8).map(visit)).join_all().await;
    server.close().await.unwrap();
}

#[tokio::test]
async fn hyper_serves_on_one_thread() {
    hyper_serves_many_clients("sm").await;
    hyper_serves_many_clients("tcp").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn hyper_serves_on_more_workers_than_cores() {
    hyper_serves_many_clients("sm").await;
    hyper_serves_many_clients("tcp").await;
}

#[tokio::test]
async fn a_call_that_is_cancelled_at_any_point_leaves_no_peer() {
    let _watchdog = Watchdog::start();
    let (server, node) = (open("sm"), open("sm"));
    let address = server
        .listen("127.0.0.1:0", Service::new(KEY))
        .await
        .unwrap();
    let held = |node: &AsyncNode| {
        let transports = node.inspect(btl::Node::transports).unwrap();
        transports.iter().map(|it| it.peers).sum::<usize>()
    };
    for turns in 0.. {
        // It is polled only once, so it is dropped also after it has connected.
        let mut call = Box::pin(node.connect_to(address, Client::new(KEY)));
        let _ = call
            .as_mut()
            .poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
        for _ in 0..turns {
            yield_now().await;
        }
        let has_connected = node.inspect(|node| node.peers().count()).unwrap() > 0;
        drop(call);
        while held(&node) + held(&server) > 0 {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        if has_connected {
            return assert!(turns > 3, "it was never cancelled half-way");
        }
    }
}
