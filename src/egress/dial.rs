//! The host's own connections, where someone else may have chosen the target. They pass the proxy's checks.

use std::sync::{Arc, LazyLock};

use tokio::net::TcpStream;

use super::route::{Lookups, Resolver, Router};
use super::upstream::Upstream;
use crate::error::{Hint, Setting};
use crate::output::RefusalReason;
use crate::policy::network::Target;
use crate::worker::proxy::ProxyError;
use crate::worker::proxy::protocol::Traffic;
use crate::{Error, ErrorCode, Policy, Result};

static LOOKUPS: LazyLock<Lookups> = LazyLock::new(Lookups::default);

pub(crate) struct Dialer {
    upstream: Arc<Upstream>,
    /// In place of the system's.
    resolver: Option<Resolver>,
}

pub(crate) struct Dialed {
    pub stream: TcpStream,
    /// Set if the stream leads to the host's proxy, which takes whole URLs: a header line for it, or nothing.
    pub proxy_credentials: Option<String>,
}

impl Dialer {
    pub fn from_environment() -> Result<Self> {
        Ok(Self { upstream: Upstream::new(|name| std::env::var(name).ok())?.into(), resolver: None })
    }

    /// Every name leads to 127.0.0.1.
    #[cfg(test)]
    pub fn on_loopback(proxy: Option<String>) -> Self {
        let upstream = Upstream::new(|name| proxy.clone().filter(|_| name == "all_proxy")).unwrap().into();
        Self { upstream, resolver: Some(|_| Ok(vec![[127, 0, 0, 1].into()])) }
    }

    /// A refusal is [`ErrorCode::PermissionDenied`], and any other failure [`ErrorCode::Unavailable`].
    pub async fn dial(&self, policy: Policy, target: &Target, traffic: Traffic) -> Result<Dialed> {
        let mut router = Router::new(policy, self.upstream.clone(), LOOKUPS.of(None));
        router.resolver = self.resolver.unwrap_or(router.resolver);
        let dialed = router.open(target, traffic).await;
        dialed.map(|(stream, proxy_credentials)| Dialed { stream, proxy_credentials }).map_err(|error| {
            match error {
                ProxyError::Refused(name, reason @ RefusalReason::Guarded) => {
                    reason.to_error(&name).with_remedies(Hint::using(
                        "If you trust it, allow that address",
                        Setting::AllowPrivateHost("ADDRESS:PORT".into()),
                    ))
                }
                ProxyError::Refused(name, reason) => reason.to_error(&name),
                ProxyError::Failed(_, why) => Error::new(ErrorCode::Unavailable, why),
                ProxyError::Closed => {
                    Error::new(ErrorCode::Unavailable, "the host's own proxy closed the connection")
                }
            }
        })
    }
}
