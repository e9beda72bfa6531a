//! What a caller chooses about the pool, and can learn of it.

use std::time::Duration;

use crate::{Error, Result};

const MAX_SIZE: usize = 4096;
const MAX_MODULES: usize = 64;

/// Options for a pool of single-use sandboxes, for [`Builder::pool`](crate::Builder::pool).
///
/// The pool builds more of whatever is asked for, on a thread of its own. A request that finds nothing
/// starts cold, and one with narrower limits is served too. A Python program also finds its interpreter started.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// use stockade::{Policy, Pool, Program, Stockade};
///
/// let stockade = Stockade::builder().pool(Pool::new().preload(["json"])).build().await?;
/// let program = Program::new("python", "import json; print(json.dumps(42))");
/// stockade.prepare(&Policy::default(), program.clone()).await?;
/// assert_eq!(stockade.run(&Policy::default(), program).await?.stdout.text(), "42\n");
/// assert_eq!(stockade.pool_stats().hits, 1);
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct Pool {
    pub(super) size: usize,
    pub(super) idle_timeout: Duration,
    pub(super) preload: Vec<String>,
}

/// From [`Stockade::pool_stats`](crate::Stockade::pool_stats).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// Sandboxes that wait for a request now.
    pub ready: usize,
    /// Requests that got one.
    pub hits: u64,
    /// Requests that started cold.
    pub misses: u64,
}

impl Default for Pool {
    fn default() -> Self {
        Self { size: 32, idle_timeout: Duration::from_secs(600), preload: Vec::new() }
    }
}

impl Pool {
    /// At most 32 sandboxes, an idle timeout of 10 minutes, and no modules.
    pub fn new() -> Self {
        Self::default()
    }

    /// The most sandboxes that wait or are being built, from 1 to 4096. Groups share them evenly.
    pub fn size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    /// A kind of sandbox that nobody has asked for in this time is no longer kept. After a sixtieth of
    /// it, only one is.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Python modules to import ahead, at most 64. A one-file program that imports any of them gets an
    /// interpreter that has all of them, and their memory counts against its limit.
    pub fn preload(mut self, modules: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.preload.extend(modules.into_iter().map(Into::into));
        self
    }

    pub(in crate::supervisor) fn check(&self) -> Result<()> {
        if !(1..=MAX_SIZE).contains(&self.size) {
            return Err(Error::request(format!("the pool's size must be from 1 to {MAX_SIZE}")));
        }
        if self.idle_timeout < Duration::from_secs(1) {
            return Err(Error::request("the pool's idle_timeout must be at least 1s"));
        }
        if self.preload.len() > MAX_MODULES {
            return Err(Error::too_large(format!("the pool preloads at most {MAX_MODULES} modules")));
        }
        let is_word = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || c == '_');
        match self.preload.iter().find(|name| name.len() > 255 || !name.split('.').all(is_word)) {
            Some(name) => Err(Error::request(format!(
                "cannot preload {:?}: write the name as an import does, such as \"matplotlib.pyplot\"",
                String::from_iter(name.chars().take(64))
            ))),
            None => Ok(()),
        }
    }
}
