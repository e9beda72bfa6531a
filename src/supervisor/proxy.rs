//! Starting a sandbox's proxy, and giving its programs the certificates to trust it.

use super::Sandbox;
use super::files::watch;
use crate::egress::{Pending, ProxyGuard, StartProxy};
use crate::wire::{ClockMode, CommandLimits, CommandSpec, Role};
use crate::{Result, Stage};

impl Sandbox {
    /// Keeps the proxy, if there is one, for a command that is about to start.
    pub(super) fn proxy_guard(&self) -> Option<ProxyGuard> {
        self.egress().map(|egress| egress.guard())
    }

    /// For a sandbox that has just been given to its caller. It starts no worker unless the proxy decrypts.
    ///
    /// The future's type is erased, since the futures that make a sandbox are nested almost as deep as rustc allows.
    pub(super) fn with_certificates(self) -> Pending<'static, Result<Self>> {
        Box::pin(async {
            #[cfg(feature = "secrets")]
            if let Some(egress) = self.egress().filter(|_| self.policy().intercepts_tls()) {
                self.seed(&egress.issue_certificates()?).await?;
            }
            Ok(self)
        })
    }

    pub(super) fn proxy_starter(&self) -> StartProxy {
        let sandbox = self.unowned();
        Box::new(move |job, connections| {
            let sandbox = sandbox.clone();
            Box::pin(async move {
                let (role, clock_mode) = (Role::Proxy, ClockMode::FromStart);
                let cpus = sandbox.policy().limits_of(Stage::Run).command_limits().cpus;
                let limits = CommandLimits { cpus, ..sandbox.plan().limits.of(role) };
                let spec = CommandSpec { role, limits, clock_mode, keeps_background: false };
                let mut proxy = sandbox.open(spec, &job, &[connections.into()]).await?;
                // Dropping the task kills the process.
                tokio::spawn(async move {
                    if let Err(error) = watch(&mut proxy).await
                        && !sandbox.is_stopped()
                    {
                        tracing::warn!(%error, "a sandbox's proxy failed");
                    }
                });
                Ok(())
            })
        })
    }
}
