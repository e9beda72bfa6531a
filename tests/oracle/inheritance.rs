//! A variable and a descriptor of the supervisor's, which a careless exec would pass on.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use rustix::fs::{MemfdFlags, memfd_create};

use super::{Breach, Canary};

pub const VARIABLE: &str = "STOCKADE_TEST_SECRET";
/// Clear of the numbers that a guest's own files get.
const LOWEST_DESCRIPTOR: RawFd = 200;

static FILE: OnceLock<File> = OnceLock::new();

/// Call it first in `main`, which it starts again with the variable set, a signal ignored and one blocked.
pub fn plant_inheritance() {
    if std::env::var_os(VARIABLE).is_none() {
        let mut again = Command::new("env");
        again.args(["--ignore-signal=USR1", "--block-signal=USR2"]).arg(std::env::current_exe().unwrap());
        let cause = again.args(std::env::args_os().skip(1)).env(VARIABLE, super::new_secret()).exec();
        panic!("cannot start again: {cause}");
    }
    FILE.get_or_init(|| {
        let low = memfd_create("canary", MemfdFlags::CLOEXEC).unwrap();
        let mut file = File::from(rustix::io::fcntl_dupfd_cloexec(low, LOWEST_DESCRIPTOR).unwrap());
        file.write_all(secret().as_bytes()).unwrap();
        rustix::io::fcntl_setfd(&file, rustix::io::FdFlags::empty()).unwrap();
        file
    });
}

pub fn secret() -> String {
    std::env::var(VARIABLE).unwrap()
}

pub fn descriptor() -> RawFd {
    FILE.get().expect("`main` calls plant_inheritance").as_raw_fd()
}

pub fn breach() -> Option<Breach> {
    let text = std::fs::read(format!("/proc/self/fd/{}", descriptor())).unwrap();
    (text != secret().as_bytes()).then(|| Canary::Descriptor.breach("its file changed"))
}
