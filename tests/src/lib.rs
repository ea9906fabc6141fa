//! Tests of btl across processes, hosts and soft-RoCE.
