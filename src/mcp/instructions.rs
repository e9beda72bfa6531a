//! What the server tells a model about its sandbox when the connection starts.

use serde_json::json;
use stockade::{Policy, Stage};

use super::guest::Guest;
use super::session::Session;

/// A policy can list a thousand.
const MAX_HOSTS_NAMED: usize = 50;
const REVIEW: &str = "What you change in the user's folder is held back, and a new sandbox starts without it. Only the \
                      user can apply it. When you finish, call the changes tool and tell them the id.";

pub(super) fn write(session: &Session, is_resumed: bool) -> String {
    let (policy, document) = (&session.policy, json!(session.policy));
    let guest = &session.guest;
    let is_read_only = document["image"]["read_only"] == true;
    let limits = json!(policy.limits_of(Stage::Run));
    let limit = |key: &str| limits[key].as_str().unwrap_or_default();
    let mut sentences = vec![
        format!(
            "All tools share one Linux sandbox, which lasts as long as this connection. Relative paths are beneath {}.",
            guest.workspace
        ),
        format!(
            "A call may take {} and use {} of memory, and the sandbox's own files may come to {}.",
            limit("timeout"),
            limit("memory"),
            limit("disk"),
        ),
    ];
    sentences.extend(guest.image.as_ref().map(|image| {
        let access = if is_read_only { "read-only" } else { "with a private writable layer" };
        format!("Its root is the image {image}, {access}, and commands run as the user {}.", guest.user)
    }));
    sentences.extend(document["sandbox"]["cwd"].as_str().map(|cwd| format!("Commands start in {cwd}.")));
    sentences.extend(policy.has_review().then(|| REVIEW.into()));
    sentences.push(network(policy));
    sentences.extend(policy.secrets().iter().map(|(name, secret)| {
        let hosts = secret.hosts().join(", ");
        format!("${name} is a placeholder. Send it as the key in a header, over HTTPS to {hosts}, and the proxy puts in the real one.")
    }));
    sentences.extend(policy.has_network().then(|| installing(policy, guest, is_read_only)));
    sentences.extend(session.ports.iter().map(|port| {
        format!("The user reaches a server on port {} of the sandbox at {}.", port.port, port.address())
    }));
    sentences.extend(is_resumed.then(|| "It has the files that an earlier connection saved.".into()));
    if let Some(folder) = &session.state_folder {
        let lost =
            "The last connection ended before its work was saved, so its latest changes may be missing.";
        sentences.extend(folder.has_unsaved_work().then(|| lost.into()));
        sentences
            .push("Save with the snapshot tool after each step that matters, and before you finish.".into());
    }
    sentences.join(" ")
}

pub(super) fn keeps_background(policy: &Policy) -> bool {
    json!(policy)["sandbox"]["background"] == "keep"
}

fn network(policy: &Policy) -> String {
    if !policy.has_network() {
        return "It has no network, so nothing can be downloaded or installed.".into();
    }
    let mut hosts = Vec::from_iter(policy.allowed_hosts().iter().map(|host| match host.strip_prefix('*') {
        Some("") => "any public host".into(),
        Some(port) if port.starts_with(':') => format!("any public host on port {}", &port[1..]),
        _ => host.clone(),
    }));
    if let Some(more @ 1..) = hosts.len().checked_sub(MAX_HOSTS_NAMED) {
        hosts.splice(MAX_HOSTS_NAMED.., [format!("{more} more")]);
    }
    hosts.extend(policy.allows_registries().then(|| "the package registries".into()));
    format!("Through the proxy in its variables, it reaches these and nothing else: {}.", hosts.join(", "))
}

fn installing(policy: &Policy, guest: &Guest, is_read_only: bool) -> String {
    let is_writable = if guest.image.is_some() { !is_read_only } else { policy.has_writable_installs() };
    let how = match (is_writable, &guest.image) {
        (true, None) => "Install as usual, with pip install, uv, npm install or cargo install".into(),
        (true, Some(_)) => {
            "Install with the image's own tools, such as pip or npm, wherever this user may write".into()
        }
        (false, _) => format!(
            "Installed software is read-only, so make a venv in {} for pip, and run npm install without -g",
            guest.workspace
        ),
    };
    let from = if policy.allows_registries() { "" } else { " Packages can come only from those hosts." };
    let system = match (guest.is_root, guest.installer.filter(|_| is_writable)) {
        (true, Some(installer)) => {
            format!(
                "Run {installer} without sudo. It works only if its mirror is one of the hosts named here."
            )
        }
        (true, None) => "Commands need no sudo.".into(),
        (false, _) => {
            format!("There is no root, so sudo and {} do not work.", guest.installer.unwrap_or("apt-get"))
        }
    };
    format!("{how}.{from} {system}")
}
