//! A queue from which entries can also be taken out of turn.

use std::collections::VecDeque;

/// An entry's place in the order of arrival.
pub(super) type Serial = u64;

pub(super) struct Arrivals<T> {
    /// The first is never a hole, and at most about half are.
    entries: VecDeque<(Serial, Option<T>)>,
    holes: usize,
    next: Serial,
}

impl<T> Arrivals<T> {
    pub(super) fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            holes: 0,
            next: 0,
        }
    }

    #[inline]
    pub(super) fn next_serial(&self) -> Serial {
        self.next
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: T) {
        self.entries.push_back((self.next, Some(entry)));
        self.next += 1;
    }

    #[inline]
    pub(super) fn first(&self) -> Option<Serial> {
        self.entries.front().map(|first| first.0)
    }

    #[inline]
    pub(super) fn get(&self, serial: Serial) -> Option<&T> {
        self.entries[self.place(serial)?].1.as_ref()
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, serial: Serial) -> Option<T> {
        match self.holes == 0 && self.first() == Some(serial) {
            true => self.entries.pop_front()?.1,
            false => self.remove_among_holes(serial),
        }
    }

    fn remove_among_holes(&mut self, serial: Serial) -> Option<T> {
        let place = self.place(serial)?;
        let removed = self.entries[place].1.take()?;
        self.holes += 1;
        self.close_holes();
        Some(removed)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Serial, &T)> {
        (self.entries.iter()).filter_map(|(serial, entry)| Some((*serial, entry.as_ref()?)))
    }

    #[inline]
    fn place(&self, serial: Serial) -> Option<usize> {
        if self.first() == Some(serial) {
            return Some(0);
        }
        self.entries.binary_search_by_key(&serial, |it| it.0).ok()
    }

    fn close_holes(&mut self) {
        while self.entries.front().is_some_and(|first| first.1.is_none()) {
            self.entries.pop_front();
            self.holes -= 1;
        }
        if 2 * self.holes > self.entries.len() {
            self.entries.retain(|entry| entry.1.is_some());
            self.holes = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_an_ordered_map_and_holds_at_most_twice_its_entries() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut queue, mut model) = (Arrivals::new(), BTreeMap::new());
        for _ in 0..20_000 {
            let next = queue.next_serial();
            let serial = rng.u64(next.saturating_sub(40)..=next);
            if rng.u8(..4) == 0 {
                queue.push(!next);
                model.insert(next, !next);
            } else {
                assert_eq!(queue.get(serial), model.get(&serial));
                assert_eq!(queue.remove(serial), model.remove(&serial));
            }
            assert_eq!(queue.first(), model.keys().next().copied());
            assert!(queue.entries.len() <= 2 * model.len());
        }
        assert!(
            queue
                .iter()
                .eq(model.iter().map(|(&serial, it)| (serial, it)))
        );
    }
}
