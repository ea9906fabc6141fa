# shellcheck shell=bash
# Installs what the scripts need on Debian and Ubuntu. Sourced, not run.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die() { say "$@"; exit 1; }

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

as_root() {
  if ((EUID == 0)); then
    "$@"
  elif command -v sudo >/dev/null; then
    sudo "$@"
  else
    die "there is no sudo; run this as root and try again: $*"
  fi
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed* ]]; }
is_available() { [[ $(LC_ALL=C apt-cache policy "$1" 2>/dev/null) =~ Candidate:\ [0-9] ]]; }

refresh_package_lists() {
  [[ -z ${lists_are_fresh:-} ]] || return 0
  lists_are_fresh=1
  # One unreachable third-party source must not stop an install from the others.
  as_root apt-get update -qq >&2 || say "apt-get update failed; going on with the lists at hand"
}

# Installs those of the named packages that are missing. It never removes one.
install_packages() {
  if ! command -v apt-get >/dev/null; then
    say "this is not Debian or Ubuntu; assuming that the like of these is installed: $*"
    return
  fi
  local package missing=()
  for package; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  refresh_package_lists
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 \
    install -y -qq --no-install-recommends --no-remove "${missing[@]}" </dev/null >&2 ||
    die "could not install ${missing[*]}"
}

need_rust() {
  local wanted found
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "$root/Cargo.toml")
  PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  if ! command -v cargo >/dev/null; then
    refresh_package_lists
    is_available rustup || die "Rust $wanted or later is needed: install it from https://rustup.rs"
    install_packages rustup ca-certificates
    rustup default stable >&2
  fi
  read -r _ found _ < <(rustc --version) || die "rustc does not run; try: rustup default stable"
  printf '%s\n' "$wanted" "$found" | sort -CV ||
    die "Rust $wanted or later is needed and this is $found; try: rustup update"
}

# Prints the folder of a libclang that the bindgen of rdma-sys can use. It fails on 16 and later.
old_libclang() {
  local version
  for version in 14 15 13; do
    if [[ -e /usr/lib/llvm-$version/lib/libclang.so ]]; then
      echo "/usr/lib/llvm-$version/lib"
      return
    fi
  done
  return 1
}

install_old_libclang() {
  local version
  command -v apt-get >/dev/null || return 1
  # With another libclang installed, the lists have been read before.
  is_installed libclang-dev || refresh_package_lists
  for version in 14 15 13; do
    if is_available "libclang-$version-dev"; then
      install_packages "libclang-$version-dev"
      return
    fi
  done
  return 1
}

# bindgen takes the newest libclang unless told otherwise. Telling it through cargo's own
# configuration makes a plain `cargo build` in this checkout work too.
pin_libclang() {
  local config=$root/.cargo/config.toml mark='# Written by scripts/lib/install.sh.'
  export LIBCLANG_PATH=$1
  if [[ ! -e $config || $(head -n 1 "$config") == "$mark" ]]; then
    mkdir -p "${config%/*}"
    printf '%s\n[env]\nLIBCLANG_PATH = "%s"\n' "$mark" "$1" >"$config"
  fi
}

# Installs what building the workspace takes, and sets `binding` to the cargo feature of the verbs
# binding that builds here. VERBS_BINDING overrides the choice.
need_build_tools() {
  # With cmake, a plain `cargo build` works too, which takes the default binding.
  install_packages build-essential cmake pkg-config libhwloc-dev libibverbs-dev librdmacm-dev ibverbs-providers
  need_rust
  binding=${VERBS_BINDING:-}
  [[ $binding =~ ^(rdma-sys|mummy|)$ ]] || die "VERBS_BINDING is '$binding'; use rdma-sys or mummy"
  if [[ $binding != mummy ]] && { old_libclang >/dev/null || install_old_libclang; }; then
    binding=rdma-sys
    pin_libclang "$(old_libclang)"
  elif [[ $binding != rdma-sys ]]; then
    [[ -n $binding ]] || say "no libclang older than 16 is on offer; building with the mummy binding"
    binding=mummy
    old_libclang >/dev/null || install_packages libclang-dev
  fi
}

# Builds btl-harness with optimisation and sets `harness` to its path.
build_harness() {
  need_build_tools
  install_packages jq
  harness=$(
    cd "$root" && cargo build --locked --release -p btl-harness --no-default-features \
      --features "$binding" --message-format json-render-diagnostics |
      jq -r 'select(.target.name == "btl-harness") | .executable // empty'
  )
  [[ -x $harness ]] || die "btl-harness did not build"
}

# Prints the first Rust program of the README.
readme_example() {
  awk '/^```/ { if (inside) exit; inside = ($0 == "```rust"); next } inside' "$root/README.md"
}
