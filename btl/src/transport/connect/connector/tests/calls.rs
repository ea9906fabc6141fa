//! Two connectors that want each other.

use rustix::io::{FdFlags, fcntl_getfd};

use super::*;
use crate::transport::Refusal;
use crate::transport::connect::ConnectErrorKind;

const HOUR: Duration = Duration::from_secs(3600);

#[test]
fn a_call_gives_both_sides_one_socket_that_children_do_not_inherit() {
    for kind in KINDS {
        let (mut a, mut b) = Side::pair(kind, &[]);
        a.connector.connect(PEER);
        assert_connect(&mut a, &mut b);
        for side in [&a, &b] {
            assert_eq!(fcntl_getfd(side.socket()), Ok(FdFlags::CLOEXEC));
            assert_eq!(side.connector.deadline(), None);
        }
    }
}

#[test]
fn simultaneous_calls_leave_one_connection_in_any_order_of_steps() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (a, b) = Side::pair(KINDS[seed as usize % 2], &[]);
        let mut sides = [a, b];
        if let Kind::Tcp = KINDS[seed as usize % 2] {
            // Several addresses of one node race too.
            let [to_a, to_b] = [0, 1].map(|side| sides[side].address());
            sides[0].reroute(&[to_b; 3]);
            sides[1].reroute(&[to_a; 3]);
        }
        for _ in 0..12 {
            let side = &mut sides[random.usize(..2)];
            match random.u8(..3) {
                0 => side.connector.connect(PEER),
                _ => side.step(random.u32(..400) * MILLISECOND),
            }
        }
        let [a, b] = &mut sides;
        a.connector.connect(PEER);
        assert_connect(a, b);
    }
}

#[test]
fn a_peer_that_is_busy_or_has_not_added_the_caller_is_waited_for() {
    for kind in KINDS {
        let (mut a, mut b) = Side::pair(kind, &[]);
        let admission = b.gate.0.remove(&a.node()).unwrap();
        a.connector.connect(PEER);
        until(|| {
            a.step(100 * MILLISECOND);
            a.connector.deadline().is_none()
        });
        for _ in 0..3 {
            a.step(HOUR);
            b.step(HOUR);
        }
        assert!(a.outcomes.is_empty() && b.outcomes.is_empty());
        b.gate.0.insert(a.node(), admission);
        assert_connect(&mut a, &mut b);
    }
}

#[test]
fn a_refusal_is_the_callers_whole_cause() {
    for (kind, refusal) in KINDS
        .into_iter()
        .zip([Refusal::Deleted, Refusal::OtherTransport])
    {
        let (mut a, mut b) = Side::pair(kind, &[]);
        b.gate.0.insert(a.node(), Admission::Refuse(refusal));
        a.connector.connect(PEER);
        until(|| {
            a.step(MILLISECOND);
            b.step(MILLISECOND);
            !a.outcomes.is_empty()
        });
        assert_eq!(a.cause().downcast_ref(), Some(&refusal));
        assert!(b.outcomes.is_empty());

        a.connector.connect(PEER);
        assert_eq!(a.connector.deadline(), None, "failure is final");
    }
}

#[test]
fn a_node_connects_to_itself() {
    for kind in KINDS {
        let mut side = Side::new(kind, 1, &[]);
        let (identity, address) = (side.connector.identity.clone(), side.connector.address());
        (side.connector.add(PEER, &identity, &address, Round(0))).unwrap();
        side.connector.connect(PEER);
        side.step(MILLISECOND);
        let [Outcome::Connected { other_end, .. }] = &side.outcomes[..] else {
            panic!("{:?}", side.outcomes);
        };
        assert_joined(side.socket(), other_end.as_ref().unwrap_or(side.socket()));
    }
}

#[test]
fn a_closed_node_on_this_host_fails_within_two_seconds() {
    for kind in KINDS {
        let (mut a, b) = Side::pair(kind, &[]);
        // Merely dropping it would leave the listener to any child that another test is starting.
        b.connector.acceptor.stop_listening();
        a.connector.connect(PEER);
        for _ in 0..200 {
            a.step(10 * MILLISECOND);
        }
        let error = a.cause().downcast_ref();
        assert!(
            matches!(error, Some(ConnectError(ConnectErrorKind::Gone { .. }))),
            "{error:?}"
        );
    }
}

#[test]
fn an_ended_process_is_recognised_before_it_is_reaped() {
    let mut child = std::process::Command::new("true").spawn().unwrap();
    until(|| crate::process::has_ended(child.id()));
    child.wait().unwrap();
    assert!(!crate::process::has_ended(std::process::id()));
}

#[test]
fn a_full_backlog_is_retried_until_everyone_is_in() {
    for kind in KINDS {
        let mut hub = Side::new(kind, 0, &[("btl.listen_backlog", "1")]);
        let mut callers: Vec<_> = (1..=12).map(|seed| Side::new(kind, seed, &[])).collect();
        for (index, caller) in callers.iter_mut().enumerate() {
            hub.add(Peer::for_tests(index as u32), caller);
            caller.add(PEER, &hub);
            caller.connector.connect(PEER);
        }
        until(|| {
            callers.iter_mut().for_each(|it| it.step(20 * MILLISECOND));
            hub.step(MILLISECOND);
            hub.outcomes.len() == callers.len()
        });
        for outcome in &hub.outcomes {
            let Outcome::Connected { peer, socket, .. } = outcome else {
                panic!("{outcome:?}");
            };
            assert_joined(callers[peer.index()].socket(), socket);
        }
        assert!(callers.iter().any(|it| it.connector.retries() > 0));
    }
}

#[test]
fn a_spent_budget_says_whom_how_often_and_why() {
    let settings = [("btl.listen_backlog", "1"), ("btl.connect_attempts", "4")];
    let (mut a, b) = Side::pair(Kind::Unix, &settings);
    let target = a.connector.plan(PEER).unwrap().targets[0];
    let _ahead: Vec<_> =
        std::iter::from_fn(|| socket::dial(target, HOUR, SocketSizes::default()).ok()).collect();
    a.connector.connect(PEER);
    for _ in 0..100 {
        a.step(10 * MILLISECOND);
    }
    let text = a.cause().to_string();
    let whom = b.node().to_string();
    for part in [&whom, "4 attempts", "backlog full", "btl.listen_backlog"] {
        assert!(text.contains(part), "{text}");
    }
    assert_eq!(a.connector.retries(), 3);
    assert_eq!(a.connector.help.count(&HELP, "cannot connect"), 1);
}

#[test]
fn forgetting_at_any_step_leaves_nothing_and_allows_a_new_start() {
    for (kind, steps) in KINDS
        .into_iter()
        .flat_map(|it| (0..3).map(move |n| (it, n)))
    {
        let (mut a, mut b) = Side::pair(kind, &[]);
        a.connector.connect(PEER);
        for side in [&mut a, &mut b].into_iter().take(steps) {
            side.step(MILLISECOND);
        }
        a.connector.forget(PEER);
        assert!(a.connector.sockets.is_empty() && a.connector.by_node.is_empty());
        assert_eq!(a.connector.deadline(), None);

        a.add(PEER, &b);
        a.connector.connect(PEER);
        assert_connect(&mut a, &mut b);
    }
}

#[test]
fn a_further_lane_reaches_both_sides() {
    let (mut a, mut b) = Side::pair(Kind::Tcp, &[]);
    a.connector.connect(PEER);
    assert_connect(&mut a, &mut b);
    let _main = [&mut a, &mut b].map(|side| side.outcomes.pop());
    a.connector.connect_lane(PEER, Lane(2), b.address());
    settle(&mut a, &mut b);
    let [one, other] = [&a, &b].map(|side| match &side.outcomes[..] {
        [Outcome::Lane { lane, socket, .. }] if *lane == Lane(2) => socket,
        other => panic!("{other:?}"),
    });
    assert_joined(one, other);
}

#[test]
fn a_fixed_port_range_is_kept_to() {
    let first = Side::new(Kind::Tcp, 1, &[]);
    let port = first.address().port();
    let range = port..=port.saturating_add(200);
    let (_listener, next) =
        socket::listen_tcp(false, range.clone(), 1, SocketSizes::default()).unwrap();
    assert!(next != port && range.contains(&next));
    let none = socket::listen_tcp(false, port..=port, 1, SocketSizes::default());
    assert!(matches!(
        none,
        Err(ConnectError(ConnectErrorKind::NoPort { .. }))
    ));
}

#[test]
fn a_bad_address_is_an_error() {
    let (mut a, b) = Side::pair(Kind::Tcp, &[]);
    let (identity, address) = (&b.connector.identity, b.connector.address());
    let mut add = |address: &[u8]| a.connector.add(PEER, identity, address, Round(0));
    for len in 0..address.len() {
        let error = add(&address[..len]).unwrap_err();
        assert!(error.to_string().contains("truncated"), "{error}");
    }
    let error = add(&Side::new(Kind::Unix, 2, &[]).connector.address()).unwrap_err();
    assert!(error.to_string().contains("format"), "{error}");
}

#[test]
fn keepalive_gives_up_within_the_timeout() {
    use rustix::net::sockopt;
    let socket = socket::tcp_mirror(HOUR, SocketSizes::default()).unwrap();
    for timeout in [3, 4, 10, 30, 600, 86_400].map(Duration::from_secs) {
        tune(&socket, timeout).unwrap();
        let idle = sockopt::tcp_keepidle(&socket).unwrap();
        let probing =
            sockopt::tcp_keepintvl(&socket).unwrap() * sockopt::tcp_keepcnt(&socket).unwrap();
        assert!((timeout / 2..=timeout * 8 / 9).contains(&(idle + probing)));
        assert!(idle <= timeout * 2 / 5, "a paused peer must be heard from");
    }
}
