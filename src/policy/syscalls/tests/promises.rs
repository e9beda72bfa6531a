//! What the threat model promises, written without the data so that a wrong edit of it fails here.

use super::super::{Meter, Referral, check_allow, check_deny};
use super::machine::{
    ALLOW, EINVAL, EMULATE, ENOPROTOOPT, ENOSYS, ENOTSUP, ENOTTY, EPERM, IGNORE, METER, REFUSE, run,
};
use super::oracle::{NUMBERS, audit_id, name, number};
use super::{Arch, Filter, compile, list, strict_deny};

/// Bits that the kernel drops from an `int`.
const HIGH: u64 = 0xffff_ffff << 32;

struct Filters([(Arch, Filter); 2]);

impl Filters {
    fn new(allow: &[String], deny: &[String]) -> Self {
        Self(Arch::ALL.map(|arch| (arch, compile(arch, allow, deny).unwrap())))
    }

    fn default() -> Self {
        Self::new(&[], &[])
    }

    /// The default, and a policy that allows all it can: some promises hold whatever the policy.
    fn default_and_widest() -> [Self; 2] {
        let all = Arch::ALL.into_iter().flat_map(|arch| (0..NUMBERS).filter_map(move |n| name(arch, n)));
        let allow: Vec<_> = all.filter(|call| check_allow(call).is_ok()).map(String::from).collect();
        [Self::default(), Self::new(&allow, &[])]
    }

    /// `calls` is a list of names. The arguments are `int`s, so each is also tried with high bits.
    #[track_caller]
    fn expect(&self, verdict: u32, calls: &str, ints: &[i32]) {
        for high in [0, HIGH] {
            let int = |index| ints.get(index).map_or(0, |int: &i32| u64::from(int.cast_unsigned()) | high);
            self.expect_raw(verdict, calls, std::array::from_fn(int));
        }
    }

    #[track_caller]
    fn expect_raw(&self, verdict: u32, calls: &str, args: [u64; 6]) {
        for call in calls.split_whitespace() {
            let mut tried = false;
            for (arch, filter) in &self.0 {
                let Some(number) = number(*arch, call) else { continue };
                assert_eq!(
                    run(filter, audit_id(*arch), number, args).verdict,
                    verdict,
                    "{arch:?} {call} {args:x?}"
                );
                tried = true;
            }
            assert!(tried, "no architecture has {call}");
        }
    }
}

#[test]
fn the_kernel_gets_no_call_that_sets_a_setuid_or_setgid_bit() {
    for filters in Filters::default_and_widest() {
        for (mode, verdict) in [(0o4755, REFUSE), (0o2755, REFUSE), (0o6000, REFUSE), (0o1777, ALLOW)] {
            let of_chmod = if verdict == REFUSE { EMULATE } else { ALLOW };
            filters.expect(of_chmod, "chmod fchmod", &[0, mode]);
            filters.expect(of_chmod, "fchmodat fchmodat2", &[0, 0, mode]);
            filters.expect(verdict, "creat mknod", &[0, mode]);
            filters.expect(verdict, "mknodat", &[0, 0, mode]);
            for flags in [libc::O_CREAT, libc::O_TMPFILE & !libc::O_DIRECTORY] {
                filters.expect(verdict, "open", &[0, flags | libc::O_WRONLY, mode]);
                filters.expect(verdict, "openat", &[0, 0, flags | libc::O_WRONLY, mode]);
            }
        }
        filters.expect(ALLOW, "open", &[0, libc::O_RDWR, -1]);
        filters.expect(ALLOW, "openat", &[0, 0, libc::O_RDWR, -1]);
        filters.expect(ENOSYS, "openat2", &[]);
    }
    Filters::default().expect(EMULATE, "setxattr lsetxattr fsetxattr", &[]);
    Filters::default().expect(ENOTSUP, "setxattrat", &[]);
}

#[test]
fn no_device_node_can_be_made() {
    let kinds =
        [(libc::S_IFCHR, REFUSE), (libc::S_IFBLK, REFUSE), (libc::S_IFIFO, ALLOW), (libc::S_IFSOCK, ALLOW)];
    for filters in Filters::default_and_widest() {
        for (kind, verdict) in kinds {
            filters.expect(verdict, "mknod", &[0, kind.cast_signed() | 0o600]);
            filters.expect(verdict, "mknodat", &[0, 0, kind.cast_signed() | 0o600]);
        }
    }
}

#[test]
fn nothing_types_into_a_terminal() {
    for filters in Filters::default_and_widest() {
        for request in [libc::TIOCSTI, libc::TIOCLINUX, libc::TIOCSETD] {
            filters.expect(REFUSE, "ioctl", &[0, i32::try_from(i128::from(request)).unwrap()]);
        }
        filters.expect(ALLOW, "ioctl", &[0, i32::try_from(i128::from(libc::TIOCGWINSZ)).unwrap()]);
    }
}

#[test]
fn there_are_no_new_namespaces_and_no_mounts() {
    use libc::{
        CLONE_NEWCGROUP, CLONE_NEWIPC, CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWPID, CLONE_NEWUSER, CLONE_NEWUTS,
    };
    let thread =
        libc::CLONE_VM | libc::CLONE_FS | libc::CLONE_FILES | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
    for filters in Filters::default_and_widest() {
        for flag in [
            CLONE_NEWCGROUP,
            CLONE_NEWIPC,
            CLONE_NEWNET,
            CLONE_NEWNS,
            CLONE_NEWPID,
            CLONE_NEWUSER,
            CLONE_NEWUTS,
        ] {
            filters.expect(REFUSE, "clone", &[flag | libc::SIGCHLD]);
        }
        filters.expect(ALLOW, "clone", &[thread]);
        filters.expect(ALLOW, "clone", &[libc::SIGCHLD]);
        filters.expect(ENOSYS, "clone3", &[]);
        filters.expect(REFUSE, "unshare setns chroot pivot_root mount umount2 mount_setattr", &[]);
        filters.expect(REFUSE, "move_mount open_tree open_tree_attr fsopen fsconfig fsmount fspick", &[]);
    }
}

#[test]
fn the_kernels_risky_interfaces_are_refused() {
    let calls = "add_key request_key keyctl io_uring_setup io_uring_enter io_uring_register bpf
        perf_event_open userfaultfd open_by_handle_at ptrace process_vm_readv process_vm_writev pidfd_getfd
        init_module finit_module delete_module kexec_load kexec_file_load reboot
        settimeofday clock_settime clock_adjtime adjtimex swapon swapoff";
    Filters::default().expect(REFUSE, calls, &[]);
}

#[test]
fn socket_families_are_an_allowlist() {
    use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_CLOEXEC, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
    let only = |allowed| if allowed { ALLOW } else { REFUSE };
    for filters in Filters::default_and_widest() {
        for family in -1..64 {
            let known = [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK].contains(&family);
            filters.expect(only(known), "socket", &[family, SOCK_DGRAM | SOCK_CLOEXEC, 0]);
            filters.expect(only(family == AF_UNIX), "socketpair", &[family, SOCK_STREAM, 0]);
        }
        for protocol in 0..32 {
            filters.expect(
                only(protocol == libc::NETLINK_ROUTE),
                "socket",
                &[AF_NETLINK, SOCK_RAW, protocol],
            );
        }
        for family in [AF_INET, AF_INET6] {
            filters.expect(ALLOW, "socket", &[family, SOCK_STREAM, libc::IPPROTO_TCP]);
            filters.expect(ALLOW, "socket", &[family, SOCK_DGRAM, libc::IPPROTO_UDP]);
            filters.expect(REFUSE, "socket", &[family, SOCK_STREAM, libc::IPPROTO_SCTP]);
            filters.expect(REFUSE, "socket", &[family, SOCK_STREAM, libc::IPPROTO_MPTCP]);
            // With protocol 0, the other types pick SCTP, DCCP or a packet socket.
            (3..16).for_each(|kind| filters.expect(REFUSE, "socket", &[family, kind, 0]));
        }
    }
}

#[test]
fn the_filter_itself_refuses_a_second_listener() {
    let set_filter = libc::SECCOMP_SET_MODE_FILTER.cast_signed();
    let listener = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER.try_into().unwrap();
    for filters in Filters::default_and_widest() {
        filters.expect(EPERM, "seccomp", &[set_filter, listener]);
        filters.expect(EPERM, "seccomp", &[set_filter, -1]);
    }
}

#[test]
fn a_guest_adds_no_filter_unless_its_policy_allows_that() {
    let set_filter = libc::SECCOMP_SET_MODE_FILTER.cast_signed();
    for (filters, verdict) in Filters::default_and_widest().iter().zip([EINVAL, ALLOW]) {
        filters.expect(verdict, "seccomp", &[set_filter, !8]);
        filters.expect(verdict, "prctl", &[libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER.cast_signed()]);
    }
}

#[test]
fn options_and_ioctls_are_allowlists() {
    use libc::{IPPROTO_IP, IPPROTO_IPV6, IPPROTO_TCP, SOL_SOCKET};
    let ordinary: [(_, &[_]); 4] = [
        (
            SOL_SOCKET,
            &[
                libc::SO_REUSEADDR,
                libc::SO_REUSEPORT,
                libc::SO_KEEPALIVE,
                libc::SO_LINGER,
                libc::SO_SNDBUF,
                libc::SO_RCVTIMEO,
                libc::SO_BROADCAST,
                libc::SO_PASSCRED,
            ],
        ),
        (
            IPPROTO_TCP,
            &[
                libc::TCP_NODELAY,
                libc::TCP_KEEPIDLE,
                libc::TCP_CORK,
                libc::TCP_USER_TIMEOUT,
                libc::TCP_QUICKACK,
            ],
        ),
        (IPPROTO_IP, &[libc::IP_TOS, libc::IP_TTL, libc::IP_PKTINFO, libc::IP_BIND_ADDRESS_NO_PORT]),
        (IPPROTO_IPV6, &[libc::IPV6_V6ONLY, libc::IPV6_TCLASS, libc::IPV6_RECVPKTINFO]),
    ];
    for filters in Filters::default_and_widest() {
        for (level, options) in ordinary {
            options.iter().for_each(|option| filters.expect(ALLOW, "setsockopt", &[0, level, *option]));
            filters.expect(ENOPROTOOPT, "setsockopt", &[0, level, 1000]);
        }
        filters.expect(ENOPROTOOPT, "setsockopt", &[0, SOL_SOCKET, libc::SO_ATTACH_FILTER]);
        filters.expect(METER, "setsockopt", &[0, SOL_SOCKET, libc::SO_RCVBUF]);
        filters.expect(IGNORE, "setsockopt", &[0, IPPROTO_IP, libc::IP_RECVERR]);
        filters.expect(ENOTSUP, "ioctl", &[0, 0x8946]);
        filters.expect(ENOTTY, "ioctl", &[0, 0x8947]);
    }
}

#[test]
fn a_denied_call_is_never_taken_for_a_metered_one() {
    let meter = |deny: &[&str], call, args| {
        let nr = number(Arch::NATIVE, call).unwrap().cast_signed();
        let call = libc::seccomp_data { nr, arch: audit_id(Arch::NATIVE), instruction_pointer: 0, args };
        super::super::referral(&compile(Arch::NATIVE, &[], &list(deny)).unwrap(), &call)
    };
    let (lock, wide) = ([0, 37, 0, 0, 0, 0], [0, HIGH | 2000, 0, 0, 0, 0]);
    assert_eq!(meter(&[], "fcntl", lock), Referral::Meter(Meter::Lock));
    assert_eq!(meter(&[], "ppoll", wide), Referral::Meter(Meter::Poll { width: 2000 }));
    assert_eq!(
        [meter(&["fcntl:locks"], "fcntl", lock), meter(&["ppoll"], "ppoll", wide)],
        [Referral::Refuse; 2]
    );
    assert_eq!(meter(&[], "fcntl", [0, 1024, 0, 0, 0, 0]), Referral::Refuse);
    assert_eq!(
        [meter(&["sendfile"], "sendfile", wide), meter(&["sysinfo"], "sysinfo", wide)],
        [Referral::Refuse; 2]
    );
}

#[test]
fn init_cannot_be_slowed_or_limited() {
    let by_pid = "prlimit64 sched_setaffinity sched_setparam sched_setscheduler sched_setattr";
    for filters in Filters::default_and_widest() {
        for (pid, verdict) in [(0, ALLOW), (1, REFUSE), (2, ALLOW)] {
            filters.expect(verdict, by_pid, &[pid]);
            // The forms for a process, a group and a user count from 0 in one call, from 1 in the other.
            for (call, process) in [("setpriority", 0), ("ioprio_set", 1)] {
                filters.expect(verdict, call, &[process, pid]);
                filters.expect(REFUSE, call, &[process + 1, pid]);
                filters.expect(REFUSE, call, &[process + 2, pid]);
            }
        }
    }
}

#[test]
fn the_core_limit_can_be_read_and_never_changed() {
    const CORE: u64 = 4;
    const NOFILE: u64 = 7;
    for filters in Filters::default_and_widest() {
        // A pointer is not null just because one of its halves is.
        for (pointer, high) in [(0x1000, 0), (1 << 32, HIGH)] {
            filters.expect_raw(IGNORE, "setrlimit", [CORE | high, pointer, 0, 0, 0, 0]);
            filters.expect_raw(IGNORE, "prlimit64", [0, CORE | high, pointer, 0, 0, 0]);
            filters.expect_raw(REFUSE, "prlimit64", [0, CORE | high, pointer, pointer, 0, 0]);
            filters.expect_raw(ALLOW, "prlimit64", [0, CORE | high, 0, pointer, 0, 0]);
            filters.expect_raw(ALLOW, "setrlimit", [NOFILE, pointer, 0, 0, 0, 0]);
            filters.expect_raw(ALLOW, "prlimit64", [0, NOFILE, pointer, pointer, 0, 0]);
        }
    }
}

#[test]
fn strict_refuses_locks_and_no_policy_allows_leases() {
    use libc::{F_GETLK, F_OFD_GETLK, F_OFD_SETLK, F_OFD_SETLKW, F_SETLK, F_SETLKW};
    for (filters, locks) in
        [(Filters::default(), ALLOW), (Filters::new(&list(&["fcntl"]), &strict_deny()), REFUSE)]
    {
        filters.expect(if locks == ALLOW { ALLOW } else { EMULATE }, "flock", &[]);
        for command in [F_GETLK, F_SETLK, F_SETLKW, F_OFD_GETLK] {
            filters.expect(locks, "fcntl", &[0, command]);
        }
        for command in [F_OFD_SETLK, F_OFD_SETLKW] {
            filters.expect(if locks == ALLOW { METER } else { REFUSE }, "fcntl", &[0, command]);
        }
        filters.expect(REFUSE, "fcntl", &[0, libc::F_SETLEASE]);
        filters.expect(ALLOW, "fcntl", &[0, libc::F_SETFD]);
    }
}

#[test]
fn a_policy_changes_what_it_names() {
    let filters =
        Filters::new(&list(&["ptrace", "sync", "bpf"]), &list(&["bpf", "uname", "mbind", "clone3"]));
    filters.expect(ALLOW, "ptrace sync", &[]);
    filters.expect(IGNORE, "syncfs", &[]);
    filters.expect(REFUSE, "bpf uname mbind", &[]);
    // Any other error would stop the C library from starting threads.
    filters.expect(ENOSYS, "clone3", &[]);
}

#[test]
fn no_policy_stops_a_command_from_starting() {
    let calls = "sendmsg recvmsg pread64 close dup2 dup3 chdir execve exit_group brk mmap mremap munmap
        open openat ioctl fcntl";
    Filters::default().expect(ALLOW, calls, &[0, i32::try_from(i128::from(libc::TIOCSCTTY)).unwrap()]);
    for call in calls.split_whitespace() {
        assert!(check_deny(call).is_err(), "{call}");
    }
}

#[test]
fn nothing_sleeps_on_a_pipes_lock_unannounced() {
    Filters::default_and_widest().iter().for_each(|filters| filters.expect(METER, "splice sendfile", &[]));
    Filters::default().expect(REFUSE, "vmsplice", &[]);
}

#[test]
fn there_are_no_huge_pages() {
    for filters in Filters::default_and_widest() {
        filters.expect(EPERM, "mmap", &[0, 0, 0, libc::MAP_HUGETLB | libc::MAP_PRIVATE]);
        filters.expect(EPERM, "memfd_create", &[0, libc::MFD_HUGETLB.cast_signed()]);
        filters.expect(EPERM, "shmget", &[0, 0, libc::SHM_HUGETLB | 0o600]);
        filters.expect(ALLOW, "mmap memfd_create shmget", &[0, 1, 0o1600, libc::MAP_PRIVATE]);
    }
}

#[test]
fn strict_watches_no_file() {
    let strict = Filters::new(&[], &strict_deny());
    strict.expect(REFUSE, "inotify_add_watch fanotify_init", &[]);
    strict.expect(REFUSE, "fcntl", &[0, libc::F_NOTIFY]);
}

#[test]
fn the_proxy_can_open_connect_start_and_signal_nothing() {
    let filters = Filters::new(&list(&["@proxy"]), &[]);
    let calls = "open openat creat socket connect bind accept accept4 sendmmsg clone fork vfork execve execveat kill tgkill \
        ptrace mprotect memfd_create unlinkat renameat2 mkdirat prctl splice sendfile getsockopt";
    filters.expect(REFUSE, calls, &[]);
    filters.expect(REFUSE, "sendto", &[3, 0, 0, libc::MSG_FASTOPEN]);
    filters.expect(REFUSE, "sendmsg", &[3, 0, libc::MSG_FASTOPEN]);
    filters.expect(REFUSE, "mmap", &[0, 0, libc::PROT_READ | libc::PROT_EXEC]);
    filters.expect(REFUSE, "socketpair", &[libc::AF_UNIX, libc::SOCK_DGRAM]);
    filters.expect(REFUSE, "ioctl", &[3, 0x8912]);
    filters.expect(REFUSE, "setsockopt", &[3, libc::IPPROTO_TCP, libc::TCP_FASTOPEN_CONNECT]);
    filters.expect(ALLOW, "read write sendto recvmsg close", &[]);
}
