//! The variables that lead a guest's programs to the proxy.

use std::ffi::OsString;

use crate::Policy;
use crate::policy::network::Host;
use crate::wire::PROXY;

/// Servers print their address as 0.0.0.0, and `stockade` is the sandbox's host name.
const BYPASS: &str = "localhost,127.0.0.1,::1,0.0.0.0,stockade";

/// Whether a guest takes this host for its own, and does not ask the proxy.
pub(crate) fn is_bypassed(host: &Host) -> bool {
    BYPASS.split(',').any(|name| Host::parse(name).as_ref() == Ok(host))
}

/// There are none without an allowlist.
pub(crate) fn variables(policy: &Policy) -> Vec<(OsString, OsString)> {
    if !policy.has_network() {
        return Vec::new();
    }
    let java_bypass = "localhost|127.0.0.1|[::1]|0.0.0.0|stockade";
    let url = format!("http://{PROXY}");
    let java = ["http", "https"]
        .map(|scheme| format!("-D{scheme}.proxyHost={} -D{scheme}.proxyPort={}", PROXY.ip(), PROXY.port()));
    let java = format!("{} -Dhttp.nonProxyHosts={java_bypass}", java.join(" "));
    let pairs = [
        ("http_proxy", url.as_str()),
        ("https_proxy", &url),
        ("HTTP_PROXY", &url),
        ("HTTPS_PROXY", &url),
        ("no_proxy", BYPASS),
        ("NO_PROXY", BYPASS),
        // Node reads the variables above only when told to, and Java never does.
        ("NODE_USE_ENV_PROXY", "1"),
    ];
    // The JVM announces it on stderr, and has no use for the registries.
    let java = policy.lists_hosts().then_some(("JAVA_TOOL_OPTIONS", java.as_str()));
    pairs.into_iter().chain(java).map(|(name, value)| (name.into(), value.into())).collect()
}
