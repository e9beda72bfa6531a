//! The calls that install packages, and the plans that a restricted launcher needs for them.

mod installer;
mod registries;
mod relay;
mod run;

use std::ffi::OsString;
use std::sync::Arc;

pub(super) use installer::{Installer, Owner};
pub(super) use registries::GuestRoutes;

use super::{Sandbox, Stockade};
use crate::packages::InstallOutcome;
use crate::packages::registries::MANAGERS;
use crate::policy::packages::{Manager, Requirements};
use crate::wire::Plan;
use crate::{Error, Language, Policy, Result, Task};

/// The most characters of a package manager's output that an error quotes.
const QUOTED: usize = 800;

impl Stockade {
    /// Installs packages for a language, or finds them in the cache, and returns `policy` with them in place
    /// of any that it had. Every sandbox of that policy has them, read-only, and they stay in the cache while
    /// it lives.
    ///
    /// ```no_run
    /// # async fn example(stockade: stockade::Stockade) -> stockade::Result<()> {
    /// let policy = stockade.install(&stockade::Policy::default(), "python", ["numpy==2.*"]).await?;
    /// let sandbox = stockade.sandbox(&policy).await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// An install that fails is [`InvalidRequest`](crate::ErrorCode::InvalidRequest), with the end of its
    /// output. [`Program::packages`](crate::Program::packages) gives all of it, as a result.
    pub async fn install(
        &self,
        policy: &Policy,
        language: &str,
        specs: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Policy> {
        self.learn_versions(policy, language).await?;
        let (language, specs) = (self.language(language)?, Vec::from_iter(specs.into_iter().map(Into::into)));
        let required = Requirements { language: language.name().into(), specs };
        let policy = policy
            .clone()
            .requiring((!required.specs.is_empty()).then(|| required.into()))
            .with_chosen_packages();
        self.packages_of(&policy).await?;
        Ok(policy)
    }

    /// A [`group`](Self::group) whose installed packages are kept under a name, so that they outlast it.
    /// The name is 1 to 64 ASCII letters, digits, dashes and underscores.
    pub fn tenant(&self, name: &str) -> Result<Self> {
        let mut group = self.group();
        group.owner = Owner::named(name)?;
        self.engine.metered_groups.lock().iter_mut().for_each(|metered| metered.extend(group.group));
        Ok(group)
    }

    /// The packages that `policy` requires. They are installed anew only if it came from another `Stockade`,
    /// and the cache lacks them.
    pub(super) async fn packages_of(&self, policy: &Policy) -> Result<Option<Arc<InstallOutcome>>> {
        let (Some(required), installer) = (&policy.packages().required, &self.engine.installer) else {
            return Ok(None);
        };
        if let Some(set) = installer.pinned(required) {
            return Ok(Some(set));
        }
        let language = self.language(&required.language)?;
        let installed = self.provide(policy, language, &required.specs).await?;
        let InstallOutcome::Failed(out) = &*installed else {
            installer.pin(required, installed.clone());
            return Ok(Some(installed));
        };
        let said = if out.stderr.written() == 0 { out.stdout.text() } else { out.stderr.text() };
        let end = said[said.ceil_char_boundary(said.len().saturating_sub(QUOTED))..].trim();
        let notes = String::from_iter(out.notes.iter().map(|note| format!("{}. ", note.text)));
        Err(Error::request(format!("the install failed: {notes}{} said {end:?}", language.manager()?)))
    }

    /// The task's own packages or the result of their failed install, or else the policy's.
    pub(super) async fn packages_for(
        &self,
        policy: &Policy,
        task: &Task,
    ) -> Result<Option<Arc<InstallOutcome>>> {
        if task.options.packages.is_empty() {
            return self.packages_of(policy).await;
        }
        let language = self.engine.planner.language_of(task)?.ok_or_else(|| {
            Error::request("cannot tell whose packages these are")
                .with_hint("Start the command with python3, node or dotnet")
        })?;
        self.provide(policy, language, &task.options.packages).await.map(Some)
    }

    async fn provide(
        &self,
        policy: &Policy,
        language: &Language,
        specs: &[String],
    ) -> Result<Arc<InstallOutcome>> {
        if policy.has_image() {
            return Err(Error::request(
                "packages are installed with the host's toolchains, which an image does not have",
            )
            .with_hint("Install them in the sandbox, or build an image that has them"));
        }
        // Boxed, so that the future of a run with no packages stays small.
        Box::pin(self.engine.installer.provide(self, &self.owner, policy, language, specs))
            .await
            .map(Arc::new)
    }

    async fn sandbox_to_install(&self, policy: Policy, language: &Language) -> Result<Sandbox> {
        self.create(&self.engine.planner.for_installing(policy, language, false)?).await?.built().await
    }

    /// The plans of the sandboxes that serve a guest's own downloads. They exist only for installed toolchains.
    pub(super) fn registry_plans(&self, policies: &[Policy]) -> Vec<Arc<Plan>> {
        let mut plans = Vec::new();
        for policy in policies.iter().filter(|policy| policy.allows_registries()) {
            let asking = MANAGERS.map(|manager| (policy.for_installing().writable_installs(false), manager));
            let relaying = (registries::helper_policy(policy, "localhost"), Manager::Pip);
            plans.extend(asking.into_iter().chain([relaying]).filter_map(|(policy, manager)| {
                let language = registries::language_of(self, manager).ok()?;
                Some(self.engine.planner.for_installing(policy, language, true).ok()?.plan)
            }));
        }
        plans
    }

    /// Adds the plans that packages need, and returns the folder of their sets, if there is a cache.
    pub(super) fn preload_packages(
        &self,
        policies: &[Policy],
        plans: &mut Vec<Arc<Plan>>,
    ) -> Result<Option<OsString>> {
        let Some(folder) = self.engine.installer.preload(policies)? else { return Ok(None) };
        let linked = |plan: &Arc<Plan>| {
            let nodes = plan.nodes.iter().cloned().chain(Manager::Npm.link()).collect();
            Arc::new(Plan { nodes, ..Plan::clone(plan) })
        };
        plans.extend(Vec::from_iter(plans.iter().map(linked)));
        for language in self.languages() {
            let Ok(manager) = language.manager() else { continue };
            let all = policies.iter().flat_map(|policy| self.engine.installer.policies(policy, manager));
            // A missing toolchain or feed is an error for those who ask for it, and for nobody else.
            let sandbox_specs =
                all.filter_map(|policy| self.engine.planner.for_installing(policy, language, true).ok());
            plans.extend(sandbox_specs.map(|spec| spec.plan));
        }
        Ok(Some(folder.into()))
    }
}
