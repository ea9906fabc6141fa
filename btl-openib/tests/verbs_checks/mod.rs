//! What the transport assumes of verbs. The simulator and a real device must both pass.

pub mod cm;
pub mod queues;
pub mod rig;
pub mod transfers;

/// Declares every check as a test on the provider that `$verbs` makes.
macro_rules! verbs_checks {
    ($verbs:expr) => {
        verbs_checks!($verbs;
            transfers::sends_arrive_whole_and_in_order,
            transfers::inline_data_is_copied_while_posting,
            transfers::writes_reads_and_atomics_reach_remote_memory,
            transfers::keys_bounds_and_rights_are_enforced,
            transfers::a_send_needs_a_long_enough_receive,
            transfers::a_send_waits_for_a_receive_or_gives_up,
            transfers::a_send_to_a_destroyed_queue_pair_fails,
            queues::completion_queues_keep_to_the_device_limit,
            queues::resizing_keeps_completions,
            queues::an_overrun_is_reported,
            queues::an_armed_queue_notifies_once,
            queues::states_come_in_order,
            queues::depths_are_enforced,
            queues::the_error_state_flushes_everything,
            queues::a_shared_queue_serves_all_and_reports_its_limit,
            queues::children_keep_their_parents,
            cm::connects_carries_data_and_disconnects,
            cm::refusals_say_who_refused,
            cm::misuse_is_an_error,
        );
    };
    ($verbs:expr; $($module:ident::$check:ident,)*) => {$(
        #[test]
        fn $check() {
            $crate::verbs_checks::$module::$check($crate::verbs_checks::rig::Rig::new($verbs));
        }
    )*};
}
