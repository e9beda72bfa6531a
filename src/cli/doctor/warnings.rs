//! Host settings that weaken the sandbox even though every layer applies.

pub fn all() -> Vec<String> {
    Vec::from_iter(core_dump_socket())
}

/// From Linux 6.16, `@` and `@@` name a socket, and the kernel connects to it whatever the core limit.
fn core_dump_socket() -> Option<String> {
    let pattern = std::fs::read_to_string("/proc/sys/kernel/core_pattern").ok()?;
    pattern.starts_with('@').then(|| {
        format!(
            "kernel.core_pattern is {:?}, a socket, so a guest's crash reaches the host's core dump handler. \
             Set it to a file or a pipe (see docs/getting-started/host-setup.md)",
            pattern.trim_end()
        )
    })
}
