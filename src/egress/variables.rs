//! The variables that lead a guest's programs to the proxy, and have them trust it.

use std::ffi::OsString;

use super::certificates::VARIABLES;
use crate::Policy;
use crate::policy::network::{Host, Target};
use crate::policy::secrets::placeholder;
use crate::wire::PROXY;

/// Servers print their address as 0.0.0.0, and `stockade` is the sandbox's host name.
const BYPASS: &str = "localhost,127.0.0.1,::1,0.0.0.0,stockade";

/// Where the proxy decrypts, these hold the sandbox's own authority and those that the host trusts.
pub(super) const BUNDLE: &str = "/run/stockade/certificates/bundle.pem";
pub(super) const JAVA_STORE: &str = "/run/stockade/certificates/bundle.jks";
const FOLDER_VARIABLES: [&str; 2] = ["SSL_CERT_DIR", "GIT_SSL_CAPATH"];
/// GitHub needs this name for an app's token. Most other servers take any.
const GIT_USER: &str = "x-access-token";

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
    let mut java = format!("{} -Dhttp.nonProxyHosts={java_bypass}", java.join(" "));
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
    let mut variables = Vec::from_iter(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));
    if policy.intercepts_tls() {
        java += &format!(" -Djavax.net.ssl.trustStore={JAVA_STORE} -Djavax.net.ssl.trustStoreType=JKS");
        let files =
            VARIABLES.into_iter().filter(|name| !FOLDER_VARIABLES.contains(name)).chain(["DENO_CERT"]);
        variables.extend(files.map(|name| (name.into(), BUNDLE.into())));
        variables.extend(policy.secrets().keys().map(|name| (name.clone(), placeholder(name))));
        variables.extend(git_credentials(policy));
    }
    // The JVM announces it on stderr, and has no use for the registries.
    variables.extend(policy.lists_hosts().then(|| ("JAVA_TOOL_OPTIONS".into(), java)));
    variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

/// Has git answer a host's demand for a password with the placeholder of that host's secret.
fn git_credentials(policy: &Policy) -> Vec<(String, String)> {
    let mut settings = Vec::new();
    let secrets = policy
        .secrets()
        .iter()
        .filter(|(_, secret)| secret.headers().iter().any(|name| name == "authorization"));
    for (name, secret) in secrets {
        let helper = format!("!f() {{ [ \"$1\" != get ] || echo password={}; }}; f", placeholder(name));
        for Target { host, port } in &secret.hosts {
            for key in host.spellings().map(|host| format!("credential.https://{host}:{port}")) {
                settings.push((format!("{key}.username"), GIT_USER.to_owned()));
                settings.push((format!("{key}.helper"), helper.clone()));
            }
        }
    }
    let count = (!settings.is_empty()).then(|| ("GIT_CONFIG_COUNT".into(), settings.len().to_string()));
    let pairs = settings.into_iter().enumerate().flat_map(|(index, (key, value))| {
        [(format!("GIT_CONFIG_KEY_{index}"), key), (format!("GIT_CONFIG_VALUE_{index}"), value)]
    });
    pairs.chain(count).collect()
}
