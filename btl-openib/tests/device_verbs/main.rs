//! The verbs checks and the rollback of `add_procs` on this host's first usable port.

#![allow(unreachable_pub, reason = "a test binary exports nothing")]

#[macro_use]
#[path = "../verbs_checks/mod.rs"]
mod verbs_checks;
mod growth;
mod rollback;
#[path = "../verbs_checks/station.rs"]
mod station;

use btl_openib::verbs::real::Real;

verbs_checks!(Real);
