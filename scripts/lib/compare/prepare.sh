# shellcheck shell=bash
# Installs and builds the contenders of scripts/compare. Sourced after ompi.sh, not run.

# Installs Open MPI and UCX, and builds mpi-bench from the source given into the file given.
# shellcheck disable=SC2154 # scripts/compare sets system_mpi.
install_peers() {
  local source=$1 program=$2 prefix
  if [[ -z $system_mpi ]] && command -v micromamba >/dev/null; then
    prefix=$(conda_open_mpi)
    export COMPARE_MPIRUN=$prefix/bin/mpirun COMPARE_UCX=$prefix/bin
    gcc -O2 "$source" -I"$prefix/include" -L"$prefix/lib" -Wl,-rpath,"$prefix/lib" -lmpi -o "$program"
  else
    install_packages openmpi-bin libopenmpi-dev ucx-utils
    export COMPARE_MPIRUN=/usr/bin/mpirun.openmpi COMPARE_UCX=/usr/bin
    mpicc.openmpi -O2 "$source" -o "$program"
  fi
}

# Sets `baseline` to the path of a harness, given one or a git revision. A revision is built once.
# shellcheck disable=SC2154 # install.sh sets root and harness.
find_baseline() {
  local commit tree
  if [[ -f $1 && -x $1 ]]; then
    baseline=$(realpath "$1")
    return
  fi
  commit=$(git -C "$root" rev-parse --verify --quiet --end-of-options "$1^{commit}") ||
    die "the baseline '$1' is neither a program nor a git revision"
  baseline=$cache/baselines/btl-harness-$commit
  [[ ! -x $baseline ]] || return 0
  say "building the baseline, $commit"
  mkdir -p "${baseline%/*}"
  tree=$(mktemp -d "$baseline.XXXXXX")
  (
    trap 'rm -rf "$tree"' EXIT
    git -C "$root" archive "$commit" | tar -x -C "$tree"
    root=$tree CARGO_TARGET_DIR=$tree/target build_harness
    mv "$harness" "$baseline"
  )
}
