//! The languages that a sandbox has. In an image a worker finds them, since no host code reads an image's files.
//!
//! A long-lived sandbox is asked each time, so it finds what has been installed in it. One-shot runs share the answer
//! of a sandbox in which nothing had run yet, so no guest chooses another's toolchain.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Sandbox;
use super::environment::Environment;
use super::images::RootImage;
use super::planner::SandboxSpec;
use crate::discovery::{Found, MAX_ANSWER, Outcome, Request};
use crate::error::Context;
use crate::language::Installed;
use crate::wire::files::FileCall;
use crate::wire::{Node, Plan};
use crate::{Language, Policy, Result};

const MAX_KNOWN: usize = 128;

/// The toolchains that were found in images, the latest first.
#[derive(Debug, Default)]
pub(super) struct KnownToolchains(Mutex<VecDeque<(Key, Arc<Found>)>>);

/// All that an answer depends on.
#[derive(Debug)]
struct Key {
    /// Its layers cannot change while it lives.
    image: Weak<RootImage>,
    nodes: Arc<[Node]>,
    language: String,
    variables: BTreeMap<String, OsString>,
}

impl Key {
    /// `None` if there is no image, or if a guest could change the answer through a writable mount.
    fn new(
        language: &Language,
        image: Option<&Arc<RootImage>>,
        plan: &Plan,
        policy: &Policy,
        environment: &Environment,
    ) -> Option<Self> {
        Some(Self {
            image: Arc::downgrade(image.filter(|_| !plan.has_writable_mount())?),
            nodes: plan.nodes.clone(),
            language: language.name().into(),
            variables: request(&[language], policy, environment).variables,
        })
    }

    fn of(language: &Language, spec: &SandboxSpec) -> Option<Self> {
        Self::new(language, spec.image.as_ref(), &spec.plan, &spec.policy, &spec.environment)
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.image.ptr_eq(&other.image)
            && (&self.language, &self.variables, &self.nodes)
                == (&other.language, &other.variables, &other.nodes)
    }
}

impl KnownToolchains {
    /// The toolchain that a new sandbox of `spec` would have, if that is known without making one.
    pub fn get<'a>(&self, language: &'a Language, spec: &'a SandboxSpec) -> Option<Installed<'a>> {
        if spec.image.is_none() {
            return language.on_host().ok();
        }
        let found = self.find(&Key::of(language, spec)?)?;
        language.in_image(Ok(found), spec.environment.variables()).ok()
    }

    /// Whether [`learn`](Self::learn) has anything to do.
    pub fn lacks(&self, language: &Language, spec: &SandboxSpec) -> bool {
        Key::of(language, spec).is_some_and(|key| self.find(&key).is_none())
    }

    /// Asks `sandbox`, which is of `spec` and must have run nothing.
    pub async fn learn(&self, language: &Language, spec: &SandboxSpec, sandbox: &Sandbox) -> Result<()> {
        let Some(key) = Key::of(language, spec) else { return Ok(()) };
        let found = sandbox.installed(language).await?.found().clone();
        let mut known = self.lock();
        known.retain(|(other, _)| other.image.strong_count() > 0 && *other != key);
        known.push_front((key, found));
        known.truncate(MAX_KNOWN);
        Ok(())
    }

    fn find(&self, key: &Key) -> Option<Arc<Found>> {
        self.lock().iter().find(|(known, _)| known == key).map(|(_, found)| found.clone())
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(Key, Arc<Found>)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sandbox {
    /// The languages that a [`Program`](crate::Program) can have in a long-lived sandbox: those that are installed
    /// on the host, or those that are in a sandbox of an [image](Policy::image) now.
    pub async fn languages(&self) -> Result<Vec<&Language>> {
        let all = Vec::from_iter(self.stockade().languages());
        if self.image().is_none() {
            return Ok(all.into_iter().filter(|language| language.locate().is_ok()).collect());
        }
        let outcomes = self.search(&all).await?;
        Ok(all
            .into_iter()
            .zip(outcomes)
            .filter_map(|(language, outcome)| outcome.ok().map(|_| language))
            .collect())
    }

    pub(super) async fn installed<'a>(&'a self, language: &'a Language) -> Result<Installed<'a>> {
        let Some(image) = self.shared_image() else { return language.on_host() };
        let key = Key::new(
            language,
            Some(image).filter(|_| self.is_one_shot()),
            self.plan(),
            self.policy(),
            self.environment(),
        );
        let outcome = match key.and_then(|key| self.stockade().engine.toolchains.find(&key)) {
            Some(found) => Ok(found),
            None => self
                .search(&[language])
                .await?
                .pop()
                .ok_or("the worker gave no answer")
                .doing("find a language")?
                .map(Arc::new),
        };
        language.in_image(outcome, self.environment().variables())
    }

    async fn search(&self, languages: &[&Language]) -> Result<Vec<Outcome>> {
        let request = postcard::to_stdvec(&request(languages, self.policy(), self.environment()))
            .doing("find a language")?;
        // Boxed, so that the future of a run with no image stays small.
        Box::pin(self.query(FileCall::FindToolchains, request, (MAX_ANSWER + 16) * languages.len())).await
    }
}

/// With the variables that every command of the sandbox starts with.
fn request(languages: &[&Language], policy: &Policy, environment: &Environment) -> Request {
    let queries = Vec::from_iter(languages.iter().map(|language| language.query()));
    let value = |name: &str| {
        policy
            .variables()
            .get(name)
            .map(OsString::from)
            .or_else(|| environment.variables().get(&OsString::from(name)).cloned())
    };
    let names = queries.iter().flat_map(|query| query.variables());
    Request { variables: names.filter_map(|name| Some((name.into(), value(name)?))).collect(), queries }
}
