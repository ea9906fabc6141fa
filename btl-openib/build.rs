//! Stops a build that has no binding here, where it gives one error and not one for each use.

#[cfg(not(any(feature = "rdma-sys", feature = "mummy")))]
compile_error!("btl-openib needs a verbs binding: turn on its feature `rdma-sys` or `mummy`");

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
}
