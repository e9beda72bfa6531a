//! `stockade serve --check`: all of a start that can be tried beside a service that is running.

use serde::Serialize;
use stockade::{Builder, Result};

use super::admission::Admission;
use super::cluster::ClusterSetup;
use super::config::Config;
use super::descriptors::DescriptorBudget;
use super::images::ImageCache;
use super::privilege::{self, ServiceUser};
use super::registry_logins::PasswordFiles;
use super::secrets::SecretSources;
use super::tenants::{self, Tenants};
use super::tls::Tls;
use super::{ServeOptions, api, listener, state};

#[derive(Serialize)]
pub struct CheckReport {
    pub tenants: Vec<String>,
    pub warnings: Vec<String>,
}

/// Builds a sandbox of each policy. It listens nowhere, and changes nothing in the state folder.
pub async fn check(builder: Builder, options: &ServeOptions<'_>) -> Result<CheckReport> {
    privilege::prepare()?;
    let (_, mut config) = options.read_config()?;
    config.ensure_a_tenant()?;
    let budget = DescriptorBudget::new(&config.settings)?;
    let warnings = config.warnings().chain(budget.shortfall(&config)).collect();
    let Config { settings, tenants: mut configs, metrics_keys } = config;
    listener::check(options.listen.unwrap_or(&settings.listen), "--listen").await?;
    if let Some((config, setup)) = settings.cluster.as_ref().zip(ClusterSetup::read(&settings)?) {
        listener::check(&config.peer_listen, "cluster.peer_listen").await?;
        setup.check().await?;
    }
    let mut policies = tenants::load_policies(&configs)?;
    SecretSources::take_from(&mut policies)?.read_into(&mut configs)?;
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
