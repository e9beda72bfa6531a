# shellcheck shell=bash disable=SC2154
# Gets the emulator, the kernels, systemd and an arm64 system from apt. Only the emulator and its tools are installed.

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
    9p 9pnet 9pnet_virtio netfs fscache ext4 jbd2 mbcache crc16 crc32c_generic overlay loop
)

# The programs of the aarch64 guest, which cannot run the host's.
arm64_packages=(
    base-files bash busybox-static coreutils dash diffutils findutils grep gzip hostname libc-bin mawk mount netbase
    procps sed tar tzdata util-linux debianutils g++ git make nodejs python3 rustc-web
)

# Whose packages `run_apt` sees, by Debian's name.
debian_arch=amd64

# run_apt apt-get|apt-cache ARGS. For arm64, apt keeps its state in the cache and takes nothing to be installed.
run_apt() {
    local state=$cache/apt-$debian_arch options=()
    if [[ $debian_arch != amd64 ]]; then
        mkdir -p "$state"/{lists,archives}/partial
        options=(
            -o "APT::Architecture=$debian_arch" -o "APT::Architectures=$debian_arch" -o "APT::Sandbox::User=$(id -un)"
            -o "Dir::State=$state" -o Dir::State::status=/dev/null -o "Dir::Cache=$state"
        )
    fi
    "$1" "${options[@]}" "${@:2}"
}

refresh_lists() {
    [[ $EUID != 0 && $debian_arch == amd64 ]] || run_apt apt-get update -qq >&2
}

# Prints the packages, and those that they need and that are not installed.
with_dependencies() {
    local lacking
    lacking=$(run_apt apt-get install --simulate --no-install-recommends "$@" | awk '/^Inst/ { print $2 }')
    printf '%s\n' "$@" "$lacking" | sort -u | grep .
}

# The guest runs this host's programs, on kernels from this host's package lists.
check_host() {
    if [[ $(uname -m) != x86_64 ]] || ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release ||
        ! command -v apt-get >/dev/null; then
        fail "the host must be Debian 12 on x86_64, with apt-get"
    fi
}

# install_tools [PACKAGE...]: those that every guest needs, and these.
install_tools() {
    local missing=() program package debian_arch=amd64
    local -A package_of=([cpio]=cpio [mke2fs]=e2fsprogs [xz]=xz-utils [zstd]=zstd)
    case $arch in
    x86_64) package_of[qemu-system-x86_64]=qemu-system-x86 ;;
    aarch64) package_of[qemu-system-aarch64]=qemu-system-arm && set -- qemu-efi-aarch64 "$@" ;;
    esac
    for program in "${!package_of[@]}"; do
        command -v "$program" >/dev/null || missing+=("${package_of[$program]}")
    done
    for package in busybox-static "$@"; do
        dpkg-query --status "$package" &>/dev/null || missing+=("$package")
    done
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
        ln -sf "usr/$folder" tree/
    done
    run_apt apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@"
    for package in *.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C tree
        rm "$package"
    done
}

unpack_with_dependencies() {
    local names packages
    refresh_lists
    names=$(with_dependencies "$@")
    mapfile -t packages <<<"$names"
    unpack "${packages[@]}"
}

newest_kernel() {
    run_apt apt-cache pkgnames "linux-image-$1." |
        sed -En '/^linux-image-[0-9.]+(-[0-9]+|\+deb12)-'"$debian_arch"'$/p' | sort -V | tail -n 1
}

provide_kernel() {
    local package suffix
    # The folder's name changes with the list of modules.
    suffix=$(cksum <<<"${modules[*]}" | cut -d ' ' -f 1)
    package=$(newest_kernel "$1")
    if [[ -z $package || ! -d $cache/$package-$suffix ]]; then
        refresh_lists
        package=$(newest_kernel "$1")
    fi
    [[ $package ]] || fail "apt has no Linux $1 for $debian_arch: this needs Debian 12 with its security updates"
    provide "$package-$suffix" fill_kernel "$package"
}

fill_kernel() {
    local release=${1#linux-image-} module
    unpack "$1"
    case $arch in
    x86_64) decompress_kernel "tree/boot/vmlinuz-$release" >vmlinux ;;
    aarch64) mv "tree/boot/vmlinuz-$release" vmlinux ;;
    esac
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
    unpack_with_dependencies "${wanted[@]}"
}

# Its tree stands in for the host's /usr and /etc. The name changes with the list of packages.
provide_arm64_system() {
    provide "system-arm64-$(cksum <<<"${arm64_packages[*]}" | cut -d ' ' -f 1)" fill_arm64_system
}

fill_arm64_system() {
    local link
    unpack_with_dependencies "${arm64_packages[@]}"
    # What the packages' install scripts would do. Bytecode is the same on every architecture.
    for link in awk:mawk cc:gcc c++:g++ which:which.debianutils; do
        ln -s "${link#*:}" "tree/usr/bin/${link%:*}"
    done
    ln -s /usr/share/zoneinfo/Etc/UTC tree/etc/localtime
    /usr/bin/python3 -m compileall -q -s tree -p / tree/usr/lib/python3.*
}
