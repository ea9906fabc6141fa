# shellcheck shell=bash
# Finds Open MPI and builds the component for it. Sourced after install.sh, not run.
# shellcheck disable=SC2154 # install.sh sets root and binding.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/btl

# Prints the path of a file that has this SHA-256, which is downloaded once.
download() {
  local url=$1 sum=$2 file=$cache/downloads/${1##*/}
  if [[ ! -e $file ]]; then
    install_packages curl ca-certificates
    say "downloading $url"
    curl -sSfL --retry 3 --create-dirs -o "$file.$$" "$url" || die "could not download $url"
    sha256sum --quiet -c <<<"$sum  $file.$$" >&2 || die "$url is not the file that is expected"
    mv "$file.$$" "$file"
  fi
  echo "$file"
}

# Prints the prefix of conda-forge's Open MPI 5.0 and UCX, which are installed once.
conda_open_mpi() {
  local prefix=$cache/peers/conda
  if [[ ! -x $prefix/bin/ucx_perftest ]]; then
    say "installing Open MPI and UCX from conda-forge into $prefix"
    mkdir -p "${prefix%/*}"
    micromamba create -y -q -p "$prefix" -c conda-forge 'openmpi=5.0' ucx >&2 || exit
  fi
  echo "$prefix"
}

# Describes the Open MPI whose ompi_info is first on the PATH, and installs one if there is none.
need_open_mpi() {
  command -v ompi_info >/dev/null || install_packages openmpi-bin
  local paths
  paths=$(ompi_info --parsable --path all) || die "ompi_info does not run"
  ompi_bin=$(sed -n 's/^path:bindir://p' <<<"$paths")
  ompi_lib=$(sed -n 's/^path:libdir://p' <<<"$paths")
  ompi_include=$(sed -n 's/^path:incdir://p' <<<"$paths")
  ompi_version=$(ompi_info --version | sed -n '1s/^Open MPI v//p')
  [[ $ompi_version == @(4.1|5.0).* ]] || die "the component is for Open MPI 4.1 and 5.0, and this is $ompi_version"
  [[ $ompi_bin != /usr/bin ]] || install_packages libopenmpi-dev
  # On Debian, plain `mpirun` may be MPICH's.
  mpirun=$ompi_bin/mpirun.openmpi
  [[ -x $mpirun ]] || mpirun=$ompi_bin/mpirun
}

# Prints a folder with the internal headers of 5.0, for an installation that lacks some or all. They
# are Debian 13's, and the component checks as it loads that they fit.
borrow_headers() {
  local pool=https://deb.debian.org/debian/pool/main folder=$cache/ompi-5.0-headers work file
  if [[ ! -d $folder ]]; then
    install_packages xz-utils libevent-dev libhwloc-dev
    mkdir -p "$cache"
    work=$(mktemp -d "$folder.XXXXXX")
    file=$(download "$pool/o/openmpi/libopenmpi-dev_5.0.7-1_amd64.deb" \
      e301a429da4839d0bfed81cee3ed104c2975cbdd46370831039b8636bf5966ca) && dpkg-deb -x "$file" "$work" || exit
    file=$(download "$pool/p/pmix/libpmix-dev_5.0.7-1_amd64.deb" \
      125cf8bfaa17725aaa0ee2bffbeadd3f37f984859772962cbe9124bba7b3ec61) && dpkg-deb -x "$file" "$work" || exit
    mv "$work"/usr/lib/*/openmpi/include/openmpi "$work/all"
    cp "$work"/usr/lib/*/pmix2/include/*.h "$work/all"
    # The package leaves these out.
    file=$(download "$pool/o/openmpi/openmpi_5.0.7.orig.tar.xz" \
      97f10c04e9b9a1771db3fd005009e4c07afa3ce739f940e41eb0fc7397cb9473) || exit
    tar -xf "$file" -C "$work/all" --strip-components 1 --wildcards '*/opal/mca/threads/pthreads/*.h'
    sed -i '/^#define OPAL_CUDA_GDR_SUPPORT /d' "$work/all/opal_config.h"
    mv -T "$work/all" "$folder"
    rm -rf "$work"
  fi
  echo "$folder"
}

# Prints the compiler's options for Open MPI's internal headers, one on a line.
header_options() {
  local folders=() folder
  IFS=: read -ra folders <<<"${OMPI_RS_HEADERS:-}"
  folders+=("$ompi_include/openmpi" "$ompi_include")
  if [[ -z ${OMPI_RS_HEADERS:-} && $ompi_version == 5.* && ! -d $ompi_include/openmpi/opal/mca/threads/pthreads ]]; then
    folder=$(borrow_headers) || exit
    folders+=("$folder")
    [[ -e $ompi_include/openmpi/opal_config.h ]] ||
      echo "-DOPAL_CUDA_GDR_SUPPORT=$(ompi_info --parsable --param btl self --level 9 | grep -c 'accelerator_eager_limit:value')"
  elif [[ -z ${OMPI_RS_HEADERS:-} && ! -e $ompi_include/openmpi/opal/mca/btl/btl.h ]]; then
    die "$ompi_include lacks Open MPI's internal headers. Configure it with --with-devel-headers, or name" \
      "the folders of its configured source in OMPI_RS_HEADERS=SOURCE:SOURCE/opal/include"
  fi
  printf -- '-isystem%s\n' "${folders[@]}"
}

# Sets `component` to a folder that has the component for this Open MPI, and builds what is out of
# date. OMPI_RS_LIBRARY names a libbtl_ompi.a to take instead of a release build of this checkout.
build_component() {
  local library=${OMPI_RS_LIBRARY:-} options source is_stale='' host=(-lopen-pal) work
  need_open_mpi
  if [[ -z $library ]]; then
    need_build_tools
    install_packages jq
    library=$(
      cd "$root" && cargo build --quiet --locked --release -p btl-ompi --no-default-features \
        --features "$binding" --message-format json-render-diagnostics |
        jq -r 'select(.target.name == "btl_ompi") | .filenames[0]'
    ) || die "btl-ompi did not build"
  fi
  component=$(dirname "$library")/ompi-$ompi_version-$(cksum <<<"$ompi_lib" | cut -d ' ' -f 1)
  for source in "$library" "$root"/btl-ompi/c/* "$root/scripts/lib/ompi.sh" "$ompi_lib/libopen-pal.so"; do
    [[ $component/mca_btl_rs.so -nt $source ]] || is_stale=1
  done
  [[ -n $is_stale ]] || return 0

  options=$(header_options) || exit
  mapfile -t options <<<"$options"
  options+=(-O2 -Wall -Werror=incompatible-pointer-types -Werror=implicit-function-declaration -fPIC -shared "-Wl,-z,defs,--as-needed")
  [[ $ompi_version == 4.* ]] || host+=(-l:libpmix.so.2)
  mkdir -p "$component"
  work=$(mktemp -d "$component.XXXXXX")
  # With one symbol exported, nothing of Rust's or of a verbs binding can clash with the program's.
  cc "${options[@]}" "$root/btl-ompi/c/glue.c" "$library" -o "$work/libbtl_ompi.so" -Wl,--gc-sections \
    -Wl,--version-script=<(echo '{ global: rs_attach; local: *; };') \
    -L"$ompi_lib" "${host[@]}" -libverbs -lrdmacm -ldl -lpthread -lm >&2 &&
    cc "${options[@]}" "$root/btl-ompi/c/gate.c" -o "$work/mca_btl_rs.so" -ldl >&2 &&
    mv "$work/libbtl_ompi.so" "$work/mca_btl_rs.so" "$component" ||
    { rm -rf "$work"; die "the component did not build for Open MPI $ompi_version"; }
  rmdir "$work"
}

# Has the jobs that are started from this shell use the component, unless their command lines differ.
select_component() {
  export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,rs
  # 5.0 would hand the shorter name of this parameter on to PMIx, which refuses the folder.
  export OMPI_MCA_opal_mca_base_component_path=$component:${OMPI_MCA_mca_base_component_path:-SYSTEM_DEFAULT:USER_DEFAULT}
  unset OMPI_MCA_mca_base_component_path
}
