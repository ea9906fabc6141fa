# shellcheck shell=bash
# Prepares QEMU, a kernel and an initial RAM disk for rxe-guest. Sourced after install.sh.
# shellcheck disable=SC2154,SC2034

cache=${XDG_CACHE_HOME:-$HOME/.cache}/btl/guest
guest_init=$root/scripts/lib/guest-init
guest_modules=(
  virtio_pci virtio_net 9pnet_virtio 9p overlay dummy macvlan veth sch_netem sch_tbf
  nf_tables
  crc32_generic rdma_rxe rdma_ucm
)

# Downloads packages and unpacks them under a folder, without installing them.
unpack_packages() {
  local into=$1 deb
  shift
  mkdir -p "$into"
  (cd "$into" && apt-get -qq -o APT::Sandbox::User=root download "$@" >&2) || return
  for deb in "$into"/*.deb; do
    dpkg-deb -x "$deb" "$into" && rm "$deb" || return
  done
}

# Sets the array `qemu` to the command that starts it.
need_qemu() {
  local own=$cache/qemu plan packages
  qemu=(qemu-system-x86_64)
  if command -v qemu-system-x86_64 >/dev/null; then return; fi
  if [[ ! -d $own ]]; then
    refresh_package_lists
    plan=$(LC_ALL=C apt-get --simulate install --no-install-recommends qemu-system-x86) ||
      die "apt cannot install qemu-system-x86: $plan"
    if ! grep -q '^Remv ' <<<"$plan"; then
      install_packages qemu-system-x86
      return
    fi
    # Seen with a qemu-utils from backports, which conflicts with the release's own QEMU.
    say "installing QEMU would remove $(awk '/^Remv /{print $2}' <<<"$plan" | xargs); unpacking it into $own instead"
    mapfile -t packages < <(awk '/^Inst /{print $2}' <<<"$plan")
    rm -rf "$own.part"
    unpack_packages "$own.part" "${packages[@]}" || die "could not download QEMU"
    mv "$own.part" "$own"
  fi
  qemu=(
    env "LD_LIBRARY_PATH=$own/usr/lib/x86_64-linux-gnu:$own/lib/x86_64-linux-gnu"
    "QEMU_MODULE_DIR=$own/usr/lib/x86_64-linux-gnu/qemu"
    "$own/usr/bin/qemu-system-x86_64" -L "$own/usr/share/qemu" -L "$own/usr/share/seabios"
  )
}

# Prints the packages that hold the distribution's general-purpose kernel and its modules. The
# cloud flavours lack rdma_rxe; Ubuntu keeps it in a package of extra modules.
kernel_packages() {
  local image=${RXE_KERNEL:-} package
  [[ -n $image ]] || image=$(
    LC_ALL=C apt-cache depends linux-image-amd64 linux-image-generic 2>/dev/null |
      awk '!found && $1 == "Depends:" && $2 ~ /^linux-image-[0-9]/ { print $2; found = 1 }'
  )
  is_available "$image" || return
  echo "$image"
  for package in linux-{binary,modules,modules-extra}-"${image#linux-image-}"; do
    if is_available "$package"; then echo "$package"; fi
  done
}

unpack_kernel() {
  local packages
  mapfile -t packages < <(kernel_packages)
  ((${#packages[@]})) || return
  say "unpacking ${packages[*]} for the guest"
  rm -rf "$1"
  unpack_packages "$1" "${packages[@]}"
}

build_image() {
  local work=$cache/building version module file name
  local tree=$work/tree ramfs=$work/ramfs
  rm -rf "$work"
  # Old lists name kernels that the mirror no longer has.
  unpack_kernel "$tree" || { refresh_package_lists && unpack_kernel "$tree"; } ||
    die "could not download a kernel; name its package in RXE_KERNEL"
  [[ -d $tree/lib/modules ]] || ln -sfT usr/lib "$tree/lib"
  version=$(ls "$tree/lib/modules")
  depmod -b "$tree" "$version"
  modprobe -d "$tree" -S "$version" --show-depends rdma_rxe >/dev/null ||
    die "kernel $version has no soft-RoCE; name another package in RXE_KERNEL"

  mkdir -p "$ramfs"/{bin,modules} "$work/image"
  for module in "${guest_modules[@]}"; do
    # Which of the others exist depends on the kernel.
    modprobe -C /dev/null -d "$tree" -S "$version" --show-depends "$module" 2>/dev/null || true
  done | awk '$1 == "insmod" && !seen[$0]++' | while read -r _ file; do
    name=${file##*/}
    name=${name%%.*}.ko
    case $file in
      *.xz) xz -dc "$file" ;;
      *.zst) zstd -qdc "$file" ;;
      *) cat "$file" ;;
    esac >"$ramfs/modules/$name"
    echo "$name"
  done >"$ramfs/modules/order"
  cp "$(command -v busybox)" "$ramfs/bin/"
  install -m 755 "$guest_init" "$ramfs/init"
  (cd "$ramfs" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/image/initrd"
  cp "$(find "$tree" -type f -name 'vmlinuz*' -print -quit)" "$work/image/vmlinuz"
  mv "$work/image" "$image"
  rm -rf "$work"
}

# Sets `qemu`, and `image` to a folder with vmlinuz and initrd.
need_guest() {
  local recipe lock
  [[ $(uname -m) == x86_64 ]] || die "the soft-RoCE guest needs an x86-64 host"
  command -v apt-get >/dev/null || die "the soft-RoCE guest needs a Debian or Ubuntu host"
  mkdir -p "$cache"
  exec {lock}>"$cache/lock"
  flock "$lock"
  install_packages busybox-static cpio kmod xz-utils zstd iproute2 ibverbs-providers ibverbs-utils
  need_qemu
  recipe=$({ cat "$guest_init" && echo "${guest_modules[*]}"; } | sha256sum)
  image=$cache/${RXE_KERNEL:-default}-${recipe:0:12}
  [[ -d $image ]] || build_image
  exec {lock}>&-
}
