//! The receiver's account of one source's credits.
//!
//! A credit is the right to fill one buffer. Credits are piggybacked on the header of any packet, or
//! sent in a *credit update* once `batch` of them are owed. An update costs no credit: it lands in
//! one of the `reserve` buffers that the other end posts beyond its window. Since
//! `batch × reserve ≥ window`, the unread updates can never outnumber those buffers.

/// The most credits that one header can refund.
pub(crate) const MAX_WINDOW: u32 = u16::MAX as u32;

/// The credit updates that one connection may have waiting in a shared receive queue.
pub(crate) const SHARED_RESERVE: u32 = 2;

/// The credits of a shared receive queue.
///
/// A peer's window and reserve together are at most an equal part of the buffers, and at most a
/// quarter of those not promised to others, so peers that come later find some too. The one
/// exception is the smallest window, which every peer gets: a sender without a credit would have to
/// ask a receiver that may be busy. If such senders find the queue empty, the device's
/// receiver-not-ready retry holds them until the receiver polls.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedCredits {
    buffers: u32,
    equal_part: u32,
    /// The windows and reserves of all connections.
    promised: u32,
}

impl SharedCredits {
    const MOST: u32 = 64;

    pub(crate) fn new(buffers: u32) -> Self {
        Self {
            buffers,
            equal_part: buffers,
            promised: 0,
        }
    }

    pub(crate) fn divide_among(&mut self, peers: u32) {
        self.equal_part = self.buffers / peers.max(1);
    }

    /// The window of a new connection, until it is [released](Self::release).
    pub(crate) fn promise(&mut self) -> u32 {
        let window = self.window_beside(self.promised);
        self.promised += window + SHARED_RESERVE;
        window
    }

    pub(crate) fn release(&mut self, window: u32) {
        self.promised -= window + SHARED_RESERVE;
    }

    /// Counts a delivered packet, and moves its sender's window toward what is due to it now.
    #[inline]
    pub(crate) fn delivered(&mut self, account: &mut CreditAccount) {
        let others = self.promised - account.window - SHARED_RESERVE;
        account.delivered(self.window_beside(others));
        self.promised = others + account.window + SHARED_RESERVE;
    }

    #[inline]
    fn window_beside(&self, others: u32) -> u32 {
        let part = self.equal_part.min(self.buffers.saturating_sub(others) / 4);
        (part.saturating_sub(SHARED_RESERVE)).clamp(2.min(self.buffers), Self::MOST)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CreditAccount {
    /// All credits: with the sender, on their way, or owed.
    window: u32,
    owed: u32,
    batch: u32,
    /// The batch that the parameters ask for.
    preferred_batch: u32,
    peer_reserve: u32,
}

impl CreditAccount {
    pub(crate) fn new(window: u32, preferred_batch: u32, peer_reserve: u32) -> Self {
        let mut account = Self {
            window,
            owed: 0,
            batch: 0,
            preferred_batch,
            peer_reserve: peer_reserve.max(1),
        };
        account.choose_batch();
        account
    }

    fn choose_batch(&mut self) {
        let safe = self.window.div_ceil(self.peer_reserve);
        self.batch = self.preferred_batch.max(safe).min(self.window).max(1);
    }

    pub(crate) fn window(&self) -> u32 {
        self.window
    }

    /// Counts a delivered packet. The window moves one step toward `target`, since a credit can
    /// be withdrawn only while the receiver holds it.
    #[inline]
    pub(crate) fn delivered(&mut self, target: u32) {
        self.owed = self.owed.saturating_add(1);
        if self.window != target {
            let step = if self.window < target { 1 } else { -1 };
            self.window = self.window.saturating_add_signed(step);
            self.owed = self.owed.saturating_add_signed(step);
            self.choose_batch();
        }
    }

    #[inline]
    pub(crate) fn needs_credit_update(&self) -> bool {
        self.owed >= self.batch
    }

    /// Whether to piggyback credits, given that `kept` of those owed have no posted buffer yet.
    ///
    /// Waiting for half a batch lets buffers be reposted in chains, and still avoids a credit
    /// update.
    #[inline]
    pub(crate) fn is_worth_piggybacking(&self, kept: u32) -> bool {
        self.owed.saturating_sub(kept) >= self.batch.div_ceil(2)
    }

    #[inline]
    pub(crate) fn refund(&mut self) -> u16 {
        self.refund_all_but(0)
    }

    #[inline]
    pub(crate) fn refund_all_but(&mut self, kept: u32) -> u16 {
        let credits = self.owed.saturating_sub(kept);
        self.owed -= credits;
        credits as u16
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(256))]

        #[test]
        fn notes_fit_the_reserve_and_a_sender_without_credits_gets_one(
            window in 1..300u32, batch in 0..400u32, reserve in 1..10u32,
        ) {
            let mut account = CreditAccount::new(window, batch, reserve);
            let mut notes = 0;
            for _ in 0..window {
                account.delivered(window);
                if account.needs_credit_update() {
                    account.refund();
                    notes += 1;
                }
            }
            prop_assert!((1..=reserve).contains(&notes));
        }

        #[test]
        fn a_window_reaches_its_target_without_stalling(from in 1..65u32, target in 1..65u32) {
            let mut account = CreditAccount::new(from, 0, SHARED_RESERVE);
            let mut credits = from;
            for _ in 0..200 {
                prop_assert!(credits > 0);
                credits -= 1;
                account.delivered(target);
                if account.needs_credit_update() {
                    credits += u32::from(account.refund());
                }
            }
            prop_assert_eq!(credits + u32::from(account.refund()), target);
        }

        #[test]
        fn shared_windows_fit_the_queue(peers in 1..500u32, spare in 0..5000u32) {
            let mut credits = SharedCredits::new(4 * peers + spare);
            credits.divide_among(peers);
            for _ in 0..peers {
                credits.promise();
            }
            prop_assert!(credits.promised <= credits.buffers);
        }

        #[test]
        fn peers_that_come_over_time_get_only_the_smallest_window_beyond_the_queue(
            buffers in 2..2000u32, packets in prop::collection::vec(0..100u32, 1..100),
        ) {
            let mut credits = SharedCredits::new(buffers);
            for (peers, packets) in (1..).zip(packets) {
                credits.divide_among(peers);
                let mut account = CreditAccount::new(credits.promise(), 0, SHARED_RESERVE);
                (0..packets).for_each(|_| credits.delivered(&mut account));
                prop_assert!(account.window == 2 || credits.promised <= buffers);
                prop_assert!(account.window <= 2.max(buffers / 4));
            }
        }
    }
}
