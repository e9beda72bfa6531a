//! A host that forbids user namespaces: to everyone, or by Debian's switch to all but root.

use super::*;

fn sysctl() -> &'static str {
    match read("/proc/sys/user/max_user_namespaces").as_str() {
        "0" => "user.max_user_namespaces",
        _ => "kernel.unprivileged_userns_clone",
    }
}

#[test]
fn nothing_runs() {
    assert_fails_closed(&[], &parent_option(), "namespaces", &[sysctl()]);
}

#[test]
fn no_waiver_gets_round_it() {
    assert_fails_closed(&[], "--without cgroup --without landlock", "namespaces", &[sysctl()]);
}
