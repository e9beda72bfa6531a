//! Why the proxy refused a connection, and what would allow it.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorCode, Hint, Setting};

/// Why a target was refused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum RefusalReason {
    NotListed,
    /// The same, in the sandbox that installs packages.
    NotForDownloads,
    NotAHost,
    Private,
    Guarded,
    /// Either of the last two, in the sandbox that installs packages.
    NotPublicForDownloads,
    /// The traffic named this host, on a connection to another.
    OtherHost,
    /// The traffic named no host, or hid it.
    Unnamed,
    /// The host's certificate could not be verified, where the proxy decrypts.
    Untrusted,
    /// The name is a request, as `METHOD HOST:PORT/PATH`.
    NoRule,
    /// The same, for one that a server might take for another.
    Ambiguous,
    /// A package index could not be served. The name says why.
    NoIndex,
    Others,
}

impl RefusalReason {
    /// The same for an install, which `[network]` does not govern.
    pub fn for_downloads(self) -> Self {
        match self {
            Self::NotListed => Self::NotForDownloads,
            Self::Private | Self::Guarded => Self::NotPublicForDownloads,
            other => other,
        }
    }

    /// Why `name` was refused, and what would allow it.
    pub fn to_error(self, name: &str) -> Error {
        let (why, hint) = match self {
            Self::NotListed => {
                ("it is not on the allowlist", Hint::using("Allow it", Setting::AllowHost(name.into())))
            }
            Self::NotForDownloads => {
                ("it is not the index", "List it under [packages] download_hosts in a policy".into())
            }
            Self::NotAHost => ("that is not a valid host and port", Hint::default()),
            Self::Private => (
                "it resolves to a private address",
                Hint::using("Allow that", Setting::AllowPrivateHost(name.into())),
            ),
            Self::Guarded => (
                "it resolves to a loopback, link-local or reserved address",
                Hint::using("Allow that address too,", Setting::AllowHost("ADDRESS:PORT".into())),
            ),
            Self::NotPublicForDownloads => (
                "it resolves to an address that is not public",
                "List that address too under [packages] download_hosts in a policy".into(),
            ),
            Self::OtherHost => {
                ("a Host header or TLS server name gave it on a connection to another host", Hint::default())
            }
            Self::Unnamed => {
                ("the tunnel did not start with TLS that shows its server name", Hint::default())
            }
            Self::Untrusted => (
                "its certificate could not be verified",
                "If it has an authority of its own, name that in the secret's ca_file or in SSL_CERT_FILE"
                    .into(),
            ),
            Self::NoRule => {
                ("no rule for that host allows it", "Add one under [[network.rules]] in a policy".into())
            }
            Self::Ambiguous => (
                "the host has rules, and a server could read another method or path in it",
                "Send it with no override header, and no encoded dot segment".into(),
            ),
            Self::NoIndex => {
                return Error::new(
                    ErrorCode::PermissionDenied,
                    format!("refused a package download: {name}"),
                );
            }
            Self::Others => {
                return Error::new(
                    ErrorCode::PermissionDenied,
                    "refused more connections than are named here",
                );
            }
        };
        let what =
            if matches!(self, Self::NoRule | Self::Ambiguous) { "the request" } else { "a connection to" };
        Error::new(ErrorCode::PermissionDenied, format!("refused {what} {name}: {why}")).with_remedies(hint)
    }
}
