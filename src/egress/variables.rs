//! The variables that lead a guest's programs to the proxy.

use std::ffi::OsString;

use crate::Policy;
use crate::wire::PROXY;

/// There are none without an allowlist.
pub(crate) fn variables(policy: &Policy) -> Vec<(OsString, OsString)> {
    if !policy.has_network() {
        return Vec::new();
    }
    let (bypass, java_bypass) = ("localhost,127.0.0.1,::1", "localhost|127.0.0.1|[::1]");
    let url = format!("http://{PROXY}");
    let java = ["http", "https"]
        .map(|scheme| format!("-D{scheme}.proxyHost={} -D{scheme}.proxyPort={}", PROXY.ip(), PROXY.port()));
    let java = format!("{} -Dhttp.nonProxyHosts={java_bypass}", java.join(" "));
    let pairs = [
        ("http_proxy", url.as_str()),
        ("https_proxy", &url),
        ("HTTP_PROXY", &url),
        ("HTTPS_PROXY", &url),
        ("no_proxy", bypass),
        ("NO_PROXY", bypass),
        // Node reads the variables above only when told to, and Java never does.
        ("NODE_USE_ENV_PROXY", "1"),
        ("JAVA_TOOL_OPTIONS", &java),
    ];
    pairs.map(|(name, value)| (name.into(), value.into())).into()
}
