//! `stockade serve --check`: all of a start that can be tried beside a service that is running.

use std::path::Path;

use serde::Serialize;
use stockade::{Builder, Result};

use super::admission::Admission;
use super::config::Config;
use super::descriptors::DescriptorBudget;
use super::images::ImageCache;
use super::privilege::{self, ServiceUser};
use super::registry_logins::PasswordFiles;
use super::reloadable_file::ReloadableFile;
use super::tenants::{self, Tenants};
use super::tls::Tls;
use super::{api, listener, state};

#[derive(Serialize)]
pub struct CheckReport {
    pub tenants: Vec<String>,
    pub warnings: Vec<String>,
}

/// Builds a sandbox of each policy. It listens nowhere, and changes nothing in the state folder.
pub async fn check(builder: Builder, config: Option<&Path>, listen: Option<&str>) -> Result<CheckReport> {
    privilege::prepare()?;
    let file = config.map(ReloadableFile::open).transpose()?;
    let mut config = file.as_ref().map_or_else(|| Ok(Config::default()), Config::read)?;
    config.ensure_a_tenant()?;
    let budget = DescriptorBudget::new(&config.settings)?;
    let warnings = config.warnings().chain(budget.shortfall(&config)).collect();
    let Config { settings, tenants: mut configs, metrics_keys } = config;
    listener::check(listen.unwrap_or(&settings.listen)).await?;
    let policies = tenants::load_policies(&configs)?;
    PasswordFiles::default().read_into(&mut configs)?;
    settings.tls.as_ref().map(Tls::load).transpose()?;
    state::check(
        &state::folder_path(settings.state_dir.as_deref())?,
        &ServiceUser::choose(settings.user.as_deref())?,
    )?;

    let (stockade, names) = (builder.build().await?, configs.keys().cloned().collect());
    let checked = async {
        api::Readiness::new(&stockade, policies.values()).await?;
        let admission = Admission::new(&settings.host)?.with_descriptor_budget(&budget);
        Tenants::new(stockade.clone(), admission, policies, Some(ImageCache::PerTenant))
            .update(configs, metrics_keys)
    };
    let checked = checked.await;
    stockade.shutdown().await;
    checked.map(|()| CheckReport { tenants: names, warnings })
}
