//! Which interfaces become spare rails.

/// An interface that is slower than the best by more than this factor is left out.
const MAX_SLOWDOWN: u64 = 4;

/// A local interface that shares a subnet with the peer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate<'a, Route> {
    pub(crate) interface: &'a str,
    pub(crate) megabits: Option<u32>,
    pub(crate) route: Route,
}

/// The candidates to connect beside the interface `main`, in their order, for `max_rails` in all.
pub(crate) fn spares<'a, Route: Copy>(
    candidates: &[Candidate<'a, Route>],
    main: &str,
    max_rails: usize,
) -> Vec<Candidate<'a, Route>> {
    let speed = |it: &Candidate<'_, Route>| it.megabits.filter(|&speed| speed > 0).map(u64::from);
    let best = candidates.iter().filter_map(speed).max().unwrap_or(0);
    let mut spares: Vec<Candidate<'a, Route>> = Vec::new();
    for candidate in candidates {
        if candidate.interface != main
            && spares.iter().all(|it| it.interface != candidate.interface)
            && speed(candidate).is_none_or(|speed| speed * MAX_SLOWDOWN >= best)
            && spares.len() + 1 < max_rails
        {
            spares.push(*candidate);
        }
    }
    spares
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(speeds: &[(&'static str, Option<u32>)], max_rails: usize) -> Vec<&'static str> {
        let candidate = |&(interface, megabits)| Candidate {
            interface,
            megabits,
            route: (),
        };
        let candidates: Vec<_> = speeds.iter().map(candidate).collect();
        let spares = spares(&candidates, "main", max_rails);
        spares.iter().map(|it| it.interface).collect()
    }

    #[test]
    fn an_interface_known_to_be_over_four_times_slower_is_left_out() {
        let speeds = [
            ("main", Some(100_000)),
            ("tenth", Some(10_000)),
            ("quarter", Some(25_000)),
            ("unknown", None),
        ];
        assert_eq!(chosen(&speeds, 4), ["quarter", "unknown"]);
        assert_eq!(chosen(&speeds, 2), ["quarter"]);
    }

    #[test]
    fn an_interface_with_two_addresses_is_one_rail() {
        let speeds = [
            ("main", None),
            ("other", None),
            ("main", None),
            ("other", None),
        ];
        assert_eq!(chosen(&speeds, 4), ["other"]);
    }
}
