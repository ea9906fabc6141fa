//! The verbs checks on this host's first usable port.

#![allow(unreachable_pub, reason = "a test binary exports nothing")]

#[macro_use]
mod verbs_checks;

use btl_openib::verbs::real::Real;

verbs_checks!(Real);
