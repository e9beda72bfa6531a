//! A language together with the toolchain that was found for it, on the host or in an image.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use super::definition::ToolchainDefinition;
use super::{Language, discover, unavailable};
use crate::Result;
use crate::discovery::template::Values;
use crate::discovery::{Found, Query};

pub(crate) type Variables = BTreeMap<OsString, OsString>;

#[derive(Debug, Clone)]
pub(crate) struct Installed<'a> {
    pub(super) language: &'a Language,
    pub(super) choice: &'a ToolchainDefinition,
    pub(super) found: Arc<Found>,
    /// Those that an image's commands start with. `None` on the host.
    image_variables: Option<&'a Variables>,
}

impl Language {
    pub(crate) fn on_host(&self) -> Result<Installed<'_>> {
        let found = self.found()?.found.clone();
        Ok(Installed {
            language: self,
            choice: &self.definition.toolchain[found.choice],
            found,
            image_variables: None,
        })
    }

    /// What to ask a worker.
    pub(crate) fn query(&self) -> Query {
        self.definition.query()
    }

    /// Takes a worker's answer about a sandbox of an image. A guest may have written it, which decides no more than
    /// what runs in that sandbox.
    pub(crate) fn in_image<'a>(
        &'a self,
        outcome: Result<Arc<Found>, String>,
        variables: &'a Variables,
    ) -> Result<Installed<'a>> {
        let lacking = |why: &str| {
            unavailable(format!("{} is not available in the image: {why}", self.name))
                .with_hint("Use an image that has it, or install it in a long-lived sandbox first")
                .shortened()
                .sanitized()
        };
        let found = outcome.map_err(|why| lacking(&why))?;
        let choice =
            self.definition.toolchain.get(found.choice).ok_or_else(|| lacking("the answer is damaged"))?;
        Ok(Installed { language: self, choice, found, image_variables: Some(variables) })
    }
}

impl Installed<'_> {
    pub fn found(&self) -> &Arc<Found> {
        &self.found
    }

    pub fn language(&self) -> &Language {
        self.language
    }

    pub fn is_on_host(&self) -> bool {
        self.image_variables.is_none()
    }

    pub(super) fn values(&self) -> &Values {
        &self.found.values
    }

    /// For every step. On the host the whole sandbox has these already. An image's own values stay.
    pub(super) fn toolchain_env(&self) -> Vec<(OsString, OsString)> {
        let Some(variables) = self.image_variables else { return Vec::new() };
        let mut env = self.values().env(&self.choice.env);
        env.retain(|(name, _)| !variables.contains_key(name));
        let path = self.image_variable("PATH").unwrap_or_default();
        let mut folders = discover::path_of(&self.found);
        folders.retain(|folder| !std::env::split_paths(&path).any(|known| known == *folder));
        if !folders.is_empty() {
            let first = Vec::from_iter(folders.iter().map(|folder| folder.as_os_str())).join(":".as_ref());
            env.push(("PATH".into(), joined(first, Some(path))));
        }
        env
    }

    /// For the run stage of a program whose sources are in `sources`.
    pub(super) fn run_env(
        &self,
        values: &Values,
        sources: &Path,
        workspace: &Path,
    ) -> Vec<(OsString, OsString)> {
        let mut env = [self.toolchain_env(), values.env(&self.choice.run_env)].concat();
        if sources != workspace {
            env.extend(self.language.definition.workspace_env.iter().map(|(name, template)| {
                let value = Vec::from_iter(template.split("{workspace}").map(OsString::from))
                    .join(workspace.as_os_str());
                (name.into(), joined(value, self.image_variable(name)))
            }));
        }
        env
    }

    fn image_variable(&self, name: &str) -> Option<OsString> {
        self.image_variables?.get(&OsString::from(name)).cloned()
    }
}

/// One search path of two. An empty entry would mean the working directory.
fn joined(first: OsString, rest: Option<OsString>) -> OsString {
    Vec::from_iter([first].into_iter().chain(rest.filter(|rest| !rest.is_empty()))).join(":".as_ref())
}
