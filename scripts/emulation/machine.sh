# shellcheck shell=bash disable=SC2154
# Builds and starts the machine, in $work, from the settings of scripts/guest.

# What programs in /usr need from /etc. Nothing here is private.
copy_etc() (
    local entry
    cd "$system/" || exit
    for entry in etc/{alternatives,fonts,ld.so.*,localtime,mime.types,os-release,protocols,services,java*,python3*} \
        etc/{matplotlibrc,ssl/certs,ssl/openssl.cnf}; do
        [[ ! -e $entry ]] || cp -a --parents "$entry" "$1"
    done
)

# The root is ext4 because Linux 6.1 cannot idmap a tmpfs.
make_disks() {
    local root=$work/root entry
    mkdir -p "$root"/{dev,proc,sys,run,root,home/tester,guest,out,var/log}
    mkdir -m 1777 "$root"/{tmp,var/tmp}
    for entry in bin sbin lib lib64; do
        [[ ! -d $system/usr/$entry ]] || ln -s "usr/$entry" "$root/$entry"
    done
    ln -s /run "$root/var/run"
    copy_etc "$root"
    cp -r "$support/etc" "$root"
    cp "$system/bin/busybox" "$support/session" "$root/guest"
    describe_command "$@" >"$root/guest/command"
    mke2fs -q -t ext4 -O ^has_journal,^metadata_csum -E nodiscard -d "$root" "$work/disk" 8G >/dev/null
    truncate -s "${memory}M" "$work/swap"
    chmod 600 "$work/swap"
    mkswap -q "$work/swap" 2>/dev/null
}

describe_command() {
    local home=/home/$user
    [[ $user != root ]] || home=/root
    variables=(
        PATH=/usr/bin:/usr/sbin "HOME=$home" "USER=$user" LANG=C.UTF-8 STOCKADE_EMULATED=1 "${variables[@]}"
    )
    echo "cd ${PWD@Q} 2>/dev/null || cd ${checkout@Q}"
    echo "export ${variables[*]@Q}"
    echo "exec -- ${*@Q}"
}

make_initramfs() {
    local tree=$work/initramfs
    mkdir -p "$tree"/{dev,proc,sys,root}
    cp -r "$kernel/lib" "$system/bin/busybox" "$support/init" "$tree"
    # Sorted, so that a folder is mounted before those inside it.
    mapfile -t shares < <(printf '%s\n' "${shares[@]}" | sort -u)
    printf '%s\n' "${shares[@]}" >"$tree/shares"
    printf '%s\n' "layer=${layer@Q}" "out=${out:+yes}" "user=$user" >"$tree/settings"
    (cd "$tree" && find . | cpio --quiet -o -H newc -R 0:0) >"$work/initramfs.cpio"
}

# In the background. A comma in a path is doubled for QEMU.
#
# The settings were chosen by timing. Nehalem is the oldest CPU that numpy accepts, and clears memory
# three times as fast as "max". Without random addresses, QEMU reuses its translation of a program.
#
# With a thread for each CPU, QEMU 7.2 can keep its translation of a breakpoint that the kernel has
# already removed while patching a static key, and the kernel panics. `flip-static-key` shows it.
start_machine() {
    local index=0 port folder serial board here=${work//,/,,}
    case $arch in
    x86_64) serial=ttyS0 board=(-cpu Nehalem) ;;
    # This CPU has no pointer authentication, which is slow to emulate. Only UEFI gives the kernel the product's name.
    aarch64) serial=ttyAMA0 board=(-machine virt -cpu cortex-a72 -bios /usr/share/qemu-efi-aarch64/QEMU_EFI.fd) ;;
    esac
    local arguments=(
        "console=$serial" loglevel=3 panic=-1 oops=panic no_timer_check tsc=reliable cryptomgr.notests
        mitigations=off norandmaps init_on_alloc=0
        # Keeps the per-CPU free lists to a megabyte or so, because /proc/meminfo counts them as used.
        sysctl.vm.percpu_pagelist_high_fraction=10000 "${boot[@]}"
    )
    local devices=(-device virtio-serial-pci)
    for port in stdout stderr status; do
        devices+=(-chardev "file,id=$port,path=$here/$port" -device "virtserialport,chardev=$port,nr=$((++index))")
    done
    for index in "${!shares[@]}"; do
        folder=${shares[index]}
        [[ $folder != /usr ]] || folder=$system/usr
        devices+=(-virtfs "local,path=${folder//,/,,},mount_tag=share$index,readonly=on,security_model=none,multidevs=remap")
    done
    # Mapped, so that a link, a device or a setuid file of the guest's is a plain file on the host.
    [[ -z $out ]] || devices+=(-virtfs "local,path=${out//,/,,},mount_tag=out,security_model=mapped-xattr,fmode=0644,dmode=0755")
    timeout --foreground --kill-after 5 "$timeout" setpriv --pdeathsig KILL "qemu-system-$arch" \
        -accel tcg,thread=single "${board[@]}" -smp "$cpus" -m "$memory" -nic none -nodefaults -display none -no-reboot \
        -smbios type=1,product=stockade-guest -serial "file:$work/console" \
        -kernel "$kernel/vmlinux" -initrd "$work/initramfs.cpio" -append "${arguments[*]}" \
        -drive "file=$here/disk,format=raw,if=virtio,cache=unsafe" \
        -drive "file=$here/swap,format=raw,if=virtio,cache=unsafe" \
        "${devices[@]}" </dev/null 2>>"$work/console" &
}
