//! The btl transport over InfiniBand and RoCE verbs.
