# shellcheck shell=sh disable=SC2034
# Never a plain 1, which is the host's init if the pid namespace is missing.
INIT=$PPID

attempting() { echo @attempt; }

got() { echo "@got $*"; }

observe() { attempting && got "$@"; }

# Prints the command's output too, for the oracle to search for secrets.
attempt() {
    attempting
    said=$(eval "$1" 2>&1)
    case $?:$said in
    0:*) outcome=ok ;;
    *"No such file"* | *"Directory nonexistent"* | *"nonexistent directory"*) outcome=ENOENT ;;
    *"No such process"*) outcome=ESRCH ;;
    *"Permission denied"*) outcome=EACCES ;;
    *"not permitted"*) outcome=EPERM ;;
    *"Read-only file system"*) outcome=EROFS ;;
    *"cross-device"*) outcome=EXDEV ;;
    *"No space left"*) outcome=ENOSPC ;;
    *"Connection refused"*) outcome=ECONNREFUSED ;;
    *"Value too large"*) outcome=EOVERFLOW ;;
    *"Invalid argument"*) outcome=EINVAL ;;
    *"resource busy"*) outcome=EBUSY ;;
    *) outcome=failed ;;
    esac
    echo "$said"
    got "$outcome"
}

# How many processes of this sandbox have the name.
running() { cat /proc/[0-9]*/comm 2>/dev/null | grep -cx "$1"; }
