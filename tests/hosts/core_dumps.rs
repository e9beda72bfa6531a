//! A host that pipes core dumps to a program, which runs as root outside every sandbox.

use std::os::unix::fs::PermissionsExt;

use super::*;

const PATTERN: &str = "/proc/sys/kernel/core_pattern";

#[test]
fn a_guests_crash_never_reaches_the_hosts_handler() {
    require_guest();
    let (folder, before) = (support::public_folder(), read(PATTERN));
    let (handler, log) = (folder.path().join("handler"), folder.path().join("log"));
    fs::write(&handler, format!("#!/bin/sh\necho \"$1\" >> {}\n", log.display())).unwrap();
    fs::set_permissions(&handler, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(PATTERN, format!("|{} %s", handler.display())).unwrap();

    let (status, out) = exec(&[], &parent_option(), "ulimit -c 0; kill -SEGV $$");
    // The same crash outside, by another signal, shows that the handler works and ignores that limit.
    Command::new("sh").args(["-c", "ulimit -c 0; kill -ABRT $$"]).status().unwrap();
    support::wait_until("the handler has run", || read(&log).contains('6'));
    fs::write(PATTERN, before).unwrap();
    assert_eq!((status, read(&log).as_str()), (139, "6"), "{out}");
}
