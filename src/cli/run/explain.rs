//! Notes that say which limit or denial may have caused a failure, and which option changes it.

use serde_json::json;
use stockade::{ExecOutput, Note, Stage, Status};

use super::RunOptions;
use crate::flags::{LIMITS, flag, limit_flag};

pub fn notes(out: &ExecOutput, is_all_streamed: bool) -> Vec<String> {
    let is_whole = is_all_streamed && out.stage == Stage::Run && out.status != Status::OutputLimit;
    let notes = out.notes.iter().map(|note| note.clone().reword(flag));
    let overflow =
        (out.status == Status::Signaled && out.stage == Stage::Run && out.signal == Some(libc::SIGSEGV))
            .then(|| "if the program recurses deeply, raise --stack".into());
    notes.filter(|note| !(is_whole && note.key == Some("output"))).map(with_hint).chain(overflow).collect()
}

/// HTTP clients skip the proxy for `localhost` and reach the sandbox's own loopback. The proxy then has no
/// denial to report, so this hint stands in for one.
pub fn loopback_hint(out: &ExecOutput, RunOptions { policy, env, .. }: &RunOptions) -> Option<String> {
    let loopback_port = |host: &String| {
        let (bare, port) = host
            .rsplit_once(':')
            .filter(|_| !host.ends_with("::1") && !host.ends_with(']'))
            .unwrap_or((host, "80"));
        ["localhost", "127.0.0.1", "::1", "[::1]"].contains(&bare).then(|| port.to_owned())
    };
    let port = policy.allow_host.iter().find_map(loopback_port)?;
    let is_no_proxy_set =
        env.iter().any(|variable| variable.as_encoded_bytes().to_ascii_lowercase().starts_with(b"no_proxy="));
    let has_failed = out.status == Status::Exited && out.stage == Stage::Run && !out.success();
    // A policy file may set `no_proxy` too.
    (has_failed && !is_no_proxy_set && policy.policy.is_none()).then(|| {
        format!(
            "loopback is the sandbox's own. With --allow-host 127.0.0.1:{port}, the host's is at \
             host.stockade.internal:{port}"
        )
    })
}

fn with_hint(Note { text, key, stage, .. }: Note) -> String {
    // Any other key is not a limit's, and its note has its own hint.
    match key.filter(|key| LIMITS.contains(key)) {
        None => text,
        Some(key) if stage == Stage::Run => format!("{text}. Raise it with {}", limit_flag(key)),
        Some(key) => {
            let stage = json!(stage);
            format!("{text}. Raise {key} under [limits.{}] in a policy", stage.as_str().unwrap_or_default())
        }
    }
}
