//! Notes that say which limit or denial may have caused a failure, and which option changes it.

use serde_json::json;
use stockade::{ExecOutput, Note, Stage, Status};

use super::RunOptions;
use crate::flags::{LIMITS, flag, limit_flag};

pub fn notes(out: &ExecOutput, is_all_streamed: bool) -> Vec<String> {
    let is_whole = is_all_streamed && out.stage == Stage::Run && out.status != Status::OutputLimit;
    let notes = out.notes.iter().map(|note| note.clone().reword(flag));
    notes.filter(|note| !(is_whole && note.key == Some("output"))).map(with_hint).collect()
}

/// HTTP clients skip the proxy for `localhost` and reach the sandbox's own loopback. The proxy then has no
/// denial to report, so this hint stands in for one.
pub fn loopback_hint(out: &ExecOutput, RunOptions { policy, env, .. }: &RunOptions) -> Option<&'static str> {
    let is_bypassed = |host: &String| {
        let bare = host.rsplit_once(':').map_or(host.as_str(), |(bare, _port)| bare);
        [host, bare].iter().any(|host| ["localhost", "127.0.0.1", "::1", "[::1]"].contains(host))
    };
    // A policy file may set `no_proxy` too.
    let may_be_set = policy.policy.is_some()
        || env
            .iter()
            .any(|variable| variable.as_encoded_bytes().to_ascii_lowercase().starts_with(b"no_proxy="));
    let has_failed = out.status == Status::Exited && out.stage == Stage::Run && !out.success();
    (has_failed && !may_be_set && policy.allow_host.iter().any(is_bypassed))
        .then_some("loopback is the sandbox's own. To reach the host's, add --env no_proxy= --env NO_PROXY=")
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
