//! The state machine alone, in virtual time.

use rustix::io::Errno;

use super::*;
use super::{Action, Dial, Event, Failure, RouteId, STAGGER, State};
use crate::transport::connect::handshake::Verdict;

struct Run {
    dial: Dial,
    start: Instant,
    now: Instant,
    /// When each attempt began, and where.
    opened: Vec<(Duration, usize)>,
}

impl Run {
    fn new(routes: usize, policy: RetryPolicy, seed: u64) -> Self {
        let (now, mut seeds) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self {
            dial: Dial::new(routes, policy, false, &mut seeds, now),
            start: now,
            now,
            opened: Vec::new(),
        }
    }

    /// Jumps from deadline to deadline until there is none. `network` gives the events that follow
    /// an attempt at some time on some route.
    fn play(&mut self, mut network: impl FnMut(Duration, usize) -> Vec<Event>) -> Duration {
        while let Some(due) = self.dial.deadline() {
            self.now = self.now.max(due);
            self.dial.tick(self.now);
            while let Some(action) = self.dial.next_action() {
                let at = self.now - self.start;
                let (route, events) = match action {
                    Action::Open(route) => {
                        self.opened.push((at, route.0));
                        (route, network(at, route.0))
                    }
                    Action::CheckDelivery(route) => (route, vec![Event::Delivered]),
                    Action::Close(route) => (route, vec![]),
                };
                for event in events {
                    self.dial.handle(route, event, self.now);
                }
            }
        }
        self.now - self.start
    }

    fn is_unreachable(&self) -> bool {
        matches!(self.dial.state(), State::Failed(Failure::Unreachable(_)))
    }
}

fn setback(setback: Setback) -> Vec<Event> {
    vec![Event::Broke(Trouble::Setback(setback))]
}

fn welcome() -> Vec<Event> {
    vec![Event::Greeted, Event::Answered(Verdict::Welcome)]
}

#[test]
fn a_listener_or_a_network_that_appears_late_is_reached() {
    use Errno as E;
    for errno in [
        E::CONNREFUSED,
        E::NETUNREACH,
        E::NETDOWN,
        E::HOSTUNREACH,
        E::HOSTDOWN,
        E::ADDRNOTAVAIL,
        E::PERM,
        E::INVAL,
    ] {
        let mut run = Run::new(1, RetryPolicy::default(), 0);
        let late = Duration::from_secs(25);
        let took = run.play(|at, _| match at < late {
            true => vec![Event::Broke(Trouble::of(errno))],
            false => welcome(),
        });
        assert!(matches!(run.dial.state(), State::Welcomed(_)), "{errno}");
        assert!(took < late + RetryPolicy::default().backoff_max);
    }
}

#[test]
fn one_that_never_appears_is_given_up_by_the_deadline() {
    let policy = RetryPolicy::default();
    for events in [setback(Setback::Refused), setback(Setback::Reset), vec![]] {
        let mut run = Run::new(1, policy, 0);
        let took = run.play(|_, _| events.clone());
        assert!(run.is_unreachable());
        assert!((policy.timeout * 49 / 50..=policy.timeout).contains(&took));
    }
}

#[test]
fn the_budget_of_attempts_holds() {
    let policy = RetryPolicy {
        attempts: 5,
        ..RetryPolicy::default()
    };
    let mut run = Run::new(1, policy, 0);
    run.play(|_, _| setback(Setback::BacklogFull));
    assert!(run.is_unreachable());
    assert_eq!(run.opened.len(), 5);
}

#[test]
fn other_errors_are_not_retried() {
    for trouble in [
        Trouble::of(Errno::AFNOSUPPORT),
        Trouble::Stranger,
        Trouble::of(Errno::MFILE),
    ] {
        let mut run = Run::new(2, RetryPolicy::default(), 0);
        run.play(|_, _| vec![Event::Broke(trouble.clone())]);
        assert!(run.is_unreachable());
        assert_eq!(run.opened, [(Duration::ZERO, 0), (Duration::ZERO, 1)]);
    }
}

#[test]
fn pauses_double_up_to_the_limit_and_differ_between_callers() {
    let policy = RetryPolicy::default();
    let pauses = |seed| {
        let mut backoff = Backoff::new(policy, seed);
        Vec::from_iter(std::iter::from_fn(|| backoff.failed(Duration::ZERO)).take(40))
    };
    for (n, pause) in pauses(1).into_iter().enumerate() {
        let longest = (policy.backoff * (1 << n.min(20))).min(policy.backoff_max);
        assert!((longest / 2..=longest).contains(&pause));
    }
    assert!(pauses(1).iter().zip(&pauses(2)).all(|(a, b)| a != b));
}

#[test]
fn a_delivered_greeting_has_no_deadline_and_does_not_block_the_next_address() {
    let mut run = Run::new(2, RetryPolicy::default(), 0);
    run.play(|_, _| vec![Event::Greeted]);
    assert!(matches!(run.dial.state(), State::Calling));
    assert_eq!(run.opened, [(Duration::ZERO, 0), (STAGGER, 1)]);
}

#[test]
fn any_events_in_any_order_end_in_a_state_that_stays() {
    let events = [
        Event::Greeted,
        Event::Delivered,
        Event::PeerGone,
        Event::Answered(Verdict::Welcome),
        Event::Answered(Verdict::Exhausted),
        Event::Broke(Trouble::Setback(Setback::Reset)),
        Event::Broke(Trouble::Stranger),
    ];
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut run = Run::new(3, RetryPolicy::default(), seed);
        let mut any = || random.choice(&events).unwrap().clone();
        run.play(|_, _| vec![any(), any()]);
        // Only routes that wait for an answer can be left, and the kernel ends those.
        for route in 0..3 {
            let stranger = Event::Broke(Trouble::Stranger);
            run.dial.handle(RouteId(route), stranger, run.now);
        }
        let end = format!("{:?}", run.dial.state());
        assert_ne!(end, "Calling");
        for (route, event) in events.iter().cloned().enumerate() {
            run.dial.handle(RouteId(route % 3), event, run.now);
        }
        assert_eq!(format!("{:?}", run.dial.state()), end);
        assert_eq!((run.dial.deadline(), run.dial.next_action()), (None, None));
    }
}
