//! The Python interpreters of a long-lived sandbox, by name.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use stockade::{Interpreter, Sandbox};

use super::failure::{ApiResult, Failure};
use super::lock;
use super::reservation::Reservation;

/// Besides the one that has no name.
pub(super) const MAX_NAMED: usize = 8;

#[derive(Default)]
pub(super) struct Interpreters(Mutex<HashMap<Option<String>, Arc<LiveInterpreter>>>);

pub(super) struct LiveInterpreter {
    pub interpreter: Interpreter,
    /// Its whole memory limit while it lives, since it can allocate between cells too. A cell holds the lock.
    pub reserved: Arc<tokio::sync::Mutex<Option<Reservation>>>,
}

impl Interpreters {
    pub fn get(&self, name: &Option<String>) -> Option<Arc<LiveInterpreter>> {
        lock(&self.0).get(name).cloned()
    }

    /// `cwd` is for a new one.
    pub fn get_or_add(
        &self,
        sandbox: &Sandbox,
        name: Option<String>,
        cwd: Option<PathBuf>,
    ) -> ApiResult<Arc<LiveInterpreter>> {
        let mut all = lock(&self.0);
        if name.is_some() && !all.contains_key(&name) {
            let is_in_use = |one: &Arc<LiveInterpreter>| {
                Arc::strong_count(one) > 1 || !one.reserved.try_lock().is_ok_and(|it| it.is_none())
            };
            all.retain(|name, one| name.is_none() || is_in_use(one));
            if all.keys().flatten().count() >= MAX_NAMED {
                return Err(Failure::over_quota(format!("the sandbox has {MAX_NAMED} named interpreters"))
                    .with_hint("End one"));
            }
        }
        let new =
            || LiveInterpreter { interpreter: sandbox.interpreter_in(cwd), reserved: Arc::default() }.into();
        Ok(all.entry(name).or_insert_with(new).clone())
    }

    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}
