//! Tenants' credentials for image registries. No error or `Debug` output has a password.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::Deserialize;
use stockade::Result;

use super::config::TenantConfig;
use super::config_error;
use super::reloadable_file::{ReloadableFile, ReloadableFiles};
use crate::toml_errors::Table;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RegistryLogin {
    user: String,
    pub password_file: PathBuf,
    #[serde(skip)]
    password: String,
}

#[derive(Default)]
pub(super) struct PasswordFiles(ReloadableFiles);

impl RegistryLogin {
    pub fn pair(&self) -> (&str, &str) {
        (&self.user, &self.password)
    }
}

impl fmt::Debug for RegistryLogin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RegistryLogin").field("password_file", &self.password_file).finish_non_exhaustive()
    }
}

impl PasswordFiles {
    pub fn read_into(&self, tenants: &mut BTreeMap<String, TenantConfig>) -> Result<()> {
        for (name, tenant) in tenants {
            for (registry, Table(login)) in &mut tenant.registries {
                let key = format!("tenants.{name}.registries.{:?}", registry.as_str());
                login.password = self.read(login).map_err(|error| error.within(key))?;
            }
        }
        Ok(())
    }

    fn read(&self, RegistryLogin { user, password_file, .. }: &RegistryLogin) -> Result<String> {
        // HTTP's Basic scheme ends the user at the first colon.
        if user.is_empty() || user.len() > 1024 || user.contains(':') {
            return Err(config_error("a user has 1 to 1024 bytes, and no colon"));
        }
        self.0.read(password_file, ReloadableFile::read_secret)
    }
}
