//! A pluggable, MPI-style byte-transfer layer.
