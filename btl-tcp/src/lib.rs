//! The btl transport over TCP.
