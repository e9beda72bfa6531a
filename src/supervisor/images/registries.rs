//! Which registries a handle's pulls trust, and with what credentials.

use std::fmt;

use crate::image::{Reference, RegistryAccess};
use crate::{Policy, Stockade};

/// A registry that the operator named for one handle.
#[derive(Clone)]
pub(crate) struct NamedRegistry {
    host: String,
    login: Option<(String, String)>,
}

impl Stockade {
    /// A handle whose pulls may reach `registry`, which is `HOST` or `HOST:PORT`, even if it is private or on
    /// loopback.
    ///
    /// A [`group`](Self::group) or a [`tenant`](Self::tenant) starts with none of these, and never has Docker's
    /// logins. No guest gains anything.
    #[must_use]
    pub fn with_registry(mut self, registry: &str) -> Self {
        self.owner.registries.push(NamedRegistry { host: registry.into(), login: None });
        self
    }

    /// As [`with_registry`](Self::with_registry), with a login. The first that is given for a registry counts.
    #[must_use]
    pub fn with_registry_login(mut self, registry: &str, user: &str, password: &str) -> Self {
        let login = Some((user.into(), password.into()));
        self.owner.registries.push(NamedRegistry { host: registry.into(), login });
        self
    }

    pub(super) fn registry_access(&self, policy: &Policy, reference: &Reference) -> RegistryAccess {
        // A tenant must not pull with the operator's own logins, or name a private address.
        let is_own = self.group.is_none();
        let named = || self.owner.registries.iter().filter(|named| reference.is_at(&named.host));
        let credentials = |NamedRegistry { host, login }: &NamedRegistry| {
            login.clone().map(|(user, password)| (host.clone(), user, password))
        };
        RegistryAccess {
            policy: policy.clone(),
            uses_docker_credentials: is_own,
            credentials: named().filter_map(credentials).collect(),
            is_name_trusted: is_own || named().next().is_some(),
        }
    }
}

impl fmt::Debug for NamedRegistry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NamedRegistry").field("host", &self.host).finish_non_exhaustive()
    }
}
