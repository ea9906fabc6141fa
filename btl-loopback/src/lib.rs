//! The btl transport between nodes of one process.
