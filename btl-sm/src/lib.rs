//! The btl transport between processes of one host, over shared memory.
