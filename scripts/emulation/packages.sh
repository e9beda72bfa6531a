# shellcheck shell=bash
# Gets the emulator, the kernels and systemd from apt. Only the emulator and its tools are installed.

shopt -s inherit_errexit

if ((EUID == 0)); then
    cache=/var/cache
else
    cache=${XDG_CACHE_HOME:-$HOME/.cache}
fi
cache=$(realpath --canonicalize-missing "${STOCKADE_GUEST_CACHE:-$cache/stockade-guest}")

# With what they depend on. Each kernel has some of them built in.
modules=(
    virtio virtio_ring virtio_pci virtio_pci_legacy_dev virtio_pci_modern_dev virtio_blk virtio_console
    9p 9pnet 9pnet_virtio netfs fscache ext4 jbd2 mbcache crc16 crc32c_generic overlay
)

refresh_lists() {
    ((EUID != 0)) || apt-get update -qq >&2
}

# The guest runs this host's programs, on kernels from this host's package lists.
check_host() {
    if [[ $(uname -m) != x86_64 ]] || ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release ||
        ! command -v apt-get >/dev/null; then
        fail "the host must be Debian 12 on x86_64, with apt-get"
    fi
}

install_tools() {
    local missing=() program
    local -A package_of=(
        [qemu-system-x86_64]=qemu-system-x86 [cpio]=cpio [mke2fs]=e2fsprogs [xz]=xz-utils [zstd]=zstd
    )
    for program in "${!package_of[@]}"; do
        command -v "$program" >/dev/null || missing+=("${package_of[$program]}")
    done
    dpkg-query --status busybox-static &>/dev/null || missing+=(busybox-static)
    [[ -x /usr/bin/python3 ]] || missing+=(python3)
    ((${#missing[@]})) || return 0
    ((EUID == 0)) || fail "as root, run: apt-get install ${missing[*]}"
    refresh_lists
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

# provide NAME FILL [ARGS]: prints a folder of the cache, which FILL fills from inside if it is new.
provide() (
    if [[ ! -d $cache/$1 ]]; then
        echo "guest: fetching $1" >&2
        rm -rf "$cache/partial"
        mkdir "$cache/partial"
        cd "$cache/partial" || exit
        "${@:2}" >&2
        mv "$cache/partial" "$cache/$1"
    fi
    echo "$cache/$1"
)

# Unpacks packages into ./tree, whose /usr is merged as the host's is.
unpack() {
    local folder package
    for folder in bin sbin lib; do
        mkdir -p "tree/usr/$folder"
        ln -s "usr/$folder" tree/
    done
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@"
    for package in *.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C tree
        rm "$package"
    done
}

newest_kernel() {
    apt-cache pkgnames "linux-image-$1." | sed -En '/^linux-image-[0-9.]+(-[0-9]+|\+deb12)-amd64$/p' |
        sort -V | tail -n 1
}

provide_kernel() {
    local package
    package=$(newest_kernel "$1")
    if [[ -z $package || ! -d $cache/$package ]]; then
        refresh_lists
        package=$(newest_kernel "$1")
    fi
    [[ $package ]] || fail "apt has no Linux $1 for amd64: this needs Debian 12 with its security updates"
    provide "$package" fill_kernel "$package"
}

fill_kernel() {
    local release=${1#linux-image-} module
    unpack "$1"
    decompress_kernel "tree/boot/vmlinuz-$release" >vmlinux
    mkdir -p "lib/modules/$release"
    for module in "${modules[@]}"; do
        find tree/usr/lib/modules -name "$module.ko*" -exec cp -t "lib/modules/$release" {} +
    done
    cp "tree/lib/modules/$release/modules.builtin" "lib/modules/$release"
    find lib -name '*.xz' -exec xz -d {} +
    busybox depmod -b . "$release"
    rm -r tree
}

# The host does in a moment what takes the emulator seconds. The offsets are the x86 boot protocol's.
decompress_kernel() {
    local sectors offset length
    sectors=$(od -An -tu1 -j $((0x1f1)) -N 1 "$1")
    read -r offset length < <(od -An -tu4 -j $((0x248)) -N 8 "$1")
    # The last four bytes are the size, and no part of the stream.
    dd if="$1" iflag=skip_bytes,count_bytes skip=$(((sectors + 1) * 512 + offset)) count=$((length - 4)) \
        bs=1M status=none of=tree/payload
    if xz -l tree/payload &>/dev/null; then xz -dc tree/payload; else zstd -dc tree/payload; fi
}

# A tree that the guest lays over the host's /usr.
provide_systemd() {
    provide systemd fill_systemd
}

fill_systemd() {
    local wanted=(
        systemd libsystemd-shared libpam-systemd
        dbus dbus-daemon dbus-system-bus-common dbus-session-bus-common dbus-user-session libdbus-1-3
    )
    local lacking
    refresh_lists
    lacking=$(apt-get install --simulate --no-install-recommends "${wanted[@]}" | awk '/^Inst/ { print $2 }')
    mapfile -t wanted < <(printf '%s\n' "${wanted[@]}" "$lacking" | sort -u | grep .)
    unpack "${wanted[@]}"
}
