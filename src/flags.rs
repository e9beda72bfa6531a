//! The command's names for the settings that hints suggest, and the flags that front ends share.

mod publish;

pub use publish::PublishedPort;
use stockade::Setting;

/// The keys of a policy's `[limits]` that have a flag.
pub const LIMITS: [&str; 8] =
    ["timeout", "cpu_time", "cpus", "memory", "stack", "disk", "processes", "output"];

/// For [`stockade::Error::reword`].
pub fn flag(setting: &Setting) -> Option<String> {
    Some(match setting {
        Setting::Limit(key) => limit_flag(key),
        Setting::Read => "--ro".into(),
        Setting::Write => "--rw".into(),
        Setting::AllowPrivateHost(host) => format!("--allow-private-host {host}"),
        Setting::AllowHost(host) => format!("--allow-host {host}"),
        Setting::Language => "--lang".into(),
        Setting::Command => "stockade exec".into(),
        Setting::Languages => "--languages FILE".into(),
        Setting::Without(layer) => format!("--without {layer}"),
        Setting::CgroupParent => "--cgroup-parent".into(),
        Setting::UidRange => "--uid-range".into(),
        Setting::ImageUidRange => "--image-uid-range".into(),
        _ => return None,
    })
}

/// The flag that sets a key of a policy's `[limits]`.
pub fn limit_flag(key: &str) -> String {
    if key == "output" { "--output-limit".into() } else { format!("--{}", key.replace('_', "-")) }
}
