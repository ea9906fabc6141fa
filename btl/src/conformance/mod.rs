//! One suite that checks the promises of the layer on any transport.
//!
//! [`conformance_suite!`](crate::conformance_suite) expands to a `#[test]` for each check:
//!
//! ```
//! mod conformance {
//!     btl::conformance_suite!(|| btl::Node::builder().with(btl_loopback::Loopback));
//! }
//! ```
//!
//! Each check opens a few nodes in the test's own process, so the transport must reach another
//! node there. Between events the nodes sleep on their descriptors, so a lost wake-up fails
//! whichever check meets it.

#![allow(missing_docs, reason = "the name of each check says what it checks")]

mod borrowing;
mod cluster;
mod keys;
mod leaving;
mod lifecycle;
mod memory;
mod messages;
mod one_sided;
mod pressure;
mod sending;
mod snapshots;
mod stopping;

/// The checks, for the macro. More are added as the layer learns of new ways to fail.
#[doc(hidden)]
pub mod checks {
    pub use super::borrowing::*;
    pub use super::keys::*;
    pub use super::leaving::*;
    pub use super::lifecycle::*;
    pub use super::memory::*;
    pub use super::messages::*;
    pub use super::one_sided::*;
    pub use super::pressure::*;
    pub use super::sending::*;
    pub use super::snapshots::*;
    pub use super::stopping::*;
}

/// Gives a builder that has the transport under test, and no other.
type Factory<'a> = &'a dyn Fn() -> crate::Builder;

/// Defines a `#[test]` for each check of the [conformance suite](crate::conformance).
///
/// The argument is evaluated once per test, and is a closure that returns a
/// [`Builder`](crate::Builder) with the transport under test. It is called once per node.
///
/// Six checks are about a peer that has room, and need a connection to hold eight short frames
/// that nobody reads. For a setting that holds fewer, such as a window of one packet,
/// `conformance_suite!(factory, no_room)` defines the others.
#[macro_export]
macro_rules! conformance_suite {
    (@each $factory:expr; $($check:ident)*) => {$(
        #[test]
        fn $check() {
            $crate::conformance::checks::$check(&$factory);
        }
    )*};
    ($factory:expr) => {
        $crate::conformance_suite! { $factory, no_room }
        $crate::conformance_suite! { @each $factory;
            short_messages_need_no_further_call
            a_sender_that_never_polls_finds_its_credit
            a_batching_scope_sends_everything_when_it_ends
            closing_needs_nothing_of_a_busy_receiver
            closing_without_a_handler_tells_one_side
            a_peer_can_be_added_again_in_any_order
        }
    };
    ($factory:expr, no_room) => {
        $crate::conformance_suite! { @each $factory;
            every_size_arrives_whole_and_in_order
            mixed_traffic_keeps_its_order
            pieces_arrive_as_one_message
            long_messages_land_in_the_named_buffer
            a_refused_message_fails_alone
            payloads_are_aligned_whatever_came_before
            wait_sent_leaves_nothing_behind
            a_message_in_two_parts_leaves_at_once_or_not_at_all
            the_receiver_enforces_its_limit_in_bytes
            a_full_inbox_stops_only_messages
            busy_senders_hold_up_no_other
            a_busy_receiver_holds_the_sender
            floods_with_replies_do_not_deadlock
            throttling_holds_the_sender
            many_senders_share_a_small_pool
            sleepers_are_woken
            add_procs_can_be_repeated
            a_peer_may_be_busy_before_its_first_connection
            crossing_first_messages_all_arrive
            deleting_delivers_first_and_allows_a_new_start
            an_unused_peer_hears_that_it_was_deleted
            a_deletion_at_any_step_of_connecting_is_heard_as_one
            closing_delivers_the_last_message
            deleting_a_stalled_peer_ends_each_operation_once
            closing_after_a_peers_death_fails
            closing_reports_a_refusal
            crossing_closes_deliver_everything
            crossing_deletions_deliver_more_than_the_limit
            messages_that_a_leaver_missed_are_reported
            both_sides_warn_of_a_missing_add_procs
            a_dead_peer_fails_only_its_own_operations
            a_panic_in_a_handler_leaves_the_node_safe_to_drop
            puts_and_gets_of_every_size
            a_put_is_visible_before_the_next_message
            bad_one_sided_operations_fail_alone
            revoking_waits_for_what_is_in_flight
            a_deleted_peer_can_start_nothing
            operations_on_a_dead_owner_fail
            a_shared_counter_ends_exact
            each_kind_of_memory_is_sent_and_landed_in
            each_kind_of_memory_is_put_from_got_into_and_a_region
            pieces_and_shares_are_in_flight_together
            each_kind_of_memory_comes_back_when_its_operation_is_cut_short
            a_header_is_seen_before_the_buffer_is_named
            a_handler_acts_and_completions_return_their_context
            operations_are_waited_for_while_other_events_go_on
            borrowed_memory_is_exchanged_in_both_directions
            borrowed_memory_is_put_from_and_got_into
            a_scope_keeps_the_messages_that_are_not_its_own
            a_scope_does_not_wait_for_a_message_that_cannot_come
            a_paused_peer_neither_prolongs_a_borrow_nor_outlives_it
            a_narrowed_key_reaches_only_its_part
            foreign_regions_overlap_and_are_revoked_with_no_help
            views_of_foreign_memory_overlap_in_flight
            an_edited_key_to_a_foreign_region_gives_no_more
            a_scope_sends_more_than_there_is_room_for_before_it_receives
            a_handler_sets_a_message_aside_for_a_scope
            a_dropped_message_fails_one_receive
            a_waker_ends_a_scope_that_waits_for_room
            revoking_a_foreign_region_ends_what_is_in_flight
            a_revocation_cuts_off_a_peer_at_its_deadline
            the_owner_has_atomics_and_waits_for_a_change
            a_reader_stays_attached_to_a_bounded_number_of_regions
            aborting_hands_back_the_callers_own_buffers_at_once
            a_peer_that_is_aborted_before_it_connects_hears_of_a_loss
            abandoning_the_node_is_a_loss_and_no_goodbye
            a_deletion_can_be_given_an_earlier_deadline
            a_waker_ends_every_kind_of_wait
            a_snapshot_shows_a_paused_peer
            a_snapshot_shows_a_peer_that_throttles_or_is_full
            a_snapshot_shows_who_is_not_connected_or_was_never_added
            a_snapshot_shows_a_revocation_and_a_refused_message_is_not_sent
        }
    };
}
