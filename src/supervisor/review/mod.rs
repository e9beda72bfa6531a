//! Reviewed folders: collecting what a guest changed in them, storing that, and applying it.
//!
//! Workers do all that touches a tree: see `worker/review/`. The host reads only the stored record, which is one file.

mod apply;
mod collect;
mod diff;
mod files;
mod selection;
mod warnings;

use std::path::Path;
use std::sync::Arc;

pub(super) use collect::Review;
use files::{Phase, Store, StoredSet};
use tokio::sync::OnceCell;

use crate::error::Context;
use crate::{Builder, Changes, ErrorCode, Result, Stockade};

/// The changes to [reviewed](crate::Policy::review) folders that wait to be applied or discarded. Cloning is cheap.
///
/// Any number of processes can use one store at once. Each call first finishes or undoes an
/// [`apply`](Self::apply) that a crash interrupted.
///
/// ```no_run
/// # async fn example(stockade: stockade::Stockade) -> stockade::Result<()> {
/// use stockade::{Command, Policy};
///
/// let policy = Policy::default().review("./project:/workspace");
/// let out = stockade.run(&policy, Command::new("make").arg("format")).await?;
/// if let Some(id) = out.changes.and_then(|changes| changes.id) {
///     let store = stockade.change_store();
///     print!("{}", store.diff(&id, &[]).await?);
///     store.apply(&id, &[]).await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct ChangeStore {
    builder: Builder,
    stockade: Arc<OnceCell<Stockade>>,
}

impl Stockade {
    /// Where its sandboxes' held-back changes are: see [`Builder::change_store`].
    pub fn change_store(&self) -> ChangeStore {
        ChangeStore { builder: self.engine.builder.clone(), stockade: OnceCell::from(self.clone()).into() }
    }
}

impl Builder {
    /// A store that starts the launcher only if a call needs a sandbox.
    #[doc(hidden)]
    pub fn lazy_change_store(self) -> ChangeStore {
        ChangeStore { builder: self, stockade: Arc::default() }
    }
}

impl ChangeStore {
    /// Every set that has changes left, oldest first. One that cannot be read has an id and nothing else.
    pub async fn list(&self) -> Result<Vec<Changes>> {
        let store = self.recovered().await?;
        blocking(move || {
            let summary = |id: String| match store.read(&id) {
                Ok(set) => Some(set.summary(&set.pending())),
                Err(error) if error.code() == ErrorCode::NotFound => None,
                Err(_) => {
                    Some(Changes { id: Some(id), folders: Vec::new(), stored: None, files: Vec::new() })
                }
            };
            let mut sets = Vec::from_iter(store.ids("")?.into_iter().filter_map(summary));
            sets.sort_by_key(|set| set.stored);
            Ok(sets)
        })
        .await
    }

    /// The changes of one set that [`apply`](Self::apply) would make for these paths, or with none, all that are left.
    pub async fn get(&self, id: &str, paths: &[&Path]) -> Result<Changes> {
        let set = self.recovered().await?.load(id).await?;
        Ok(set.summary(&set.select(paths)?))
    }

    /// The same changes as a unified diff for a person, with its control characters escaped. It is at most 256 MiB.
    pub async fn diff(&self, id: &str, paths: &[&Path]) -> Result<String> {
        let set = self.recovered().await?.load(id).await?;
        let selected = set.select(paths)?;
        blocking(move || diff::of(&set.record, &selected)).await
    }

    /// Makes the changes at and beneath these paths, or with none, all of them. It returns those that it made, and
    /// the others stay in the set. A path is relative to the reviewed folder, or is the host's absolute one.
    ///
    /// It makes all of them or none. If the host has changed one since the sandbox started, the error is
    /// [`Conflict`](ErrorCode::Conflict). Dropping the future does not stop it.
    pub async fn apply(&self, id: &str, paths: &[&Path]) -> Result<Changes> {
        let (this, id) = (self.clone(), id.to_owned());
        let paths = Vec::from_iter(paths.iter().map(|path| path.to_path_buf()));
        let apply =
            async move { this.apply_now(&id, &Vec::from_iter(paths.iter().map(AsRef::as_ref))).await };
        tokio::spawn(apply).await.doing("apply the changes")?
    }

    async fn apply_now(&self, id: &str, paths: &[&Path]) -> Result<Changes> {
        let store = self.recovered_except(id).await?;
        let lock = store.lock().await?;
        let mut set = store.load(id).await?;
        let mut selected = set.select(paths)?;
        let summary = set.summary(&selected);
        if let Some((phase, earlier)) = set.journal.open.take() {
            self.recover(&store, &lock, id).await?;
            // That may have finished an earlier try of this very call.
            for number in (0..selected.len()).filter(|it| phase == Phase::Committed && earlier.selected[*it])
            {
                (selected[number], set.journal.applied[number]) = (false, true);
            }
        }
        if selected.contains(&true) {
            apply::selected(self.stockade().await?, &store, &lock, set, selected).await?;
        }
        Ok(summary)
    }

    /// Deletes what is left of a set. The reviewed folders stay as they are.
    pub async fn discard(&self, id: &str) -> Result<()> {
        let store = self.recovered_except(id).await?;
        let lock = store.lock().await?;
        // With its record or its folder gone, nothing can be undone.
        let is_recoverable =
            |set: &StoredSet| set.record.index.folders.iter().any(|it| Path::new(it).is_dir());
        match store.load(id).await {
            Ok(set) if is_recoverable(&set) => self.recover(&store, &lock, id).await?,
            Err(error) if error.code() == ErrorCode::NotFound => return Err(error),
            _ => {}
        }
        store.remove(id)
    }

    /// Stops the launcher, if this store has started one.
    #[doc(hidden)]
    pub async fn close(self) {
        if let Some(stockade) = self.stockade.get() {
            stockade.clone().shutdown().await;
        }
    }

    async fn stockade(&self) -> Result<&Stockade> {
        self.stockade.get_or_try_init(|| self.builder.clone().build()).await
    }

    async fn recovered(&self) -> Result<Store> {
        self.recovered_except("").await
    }

    /// A set that cannot be recovered now holds up no other. Applying or discarding that set itself reports why.
    async fn recovered_except(&self, own: &str) -> Result<Store> {
        let store = Store::open(self.builder.change_store.as_deref())?;
        for id in store.interrupted()?.into_iter().filter(|id| id != own) {
            if let Err(error) = self.recover(&store, &store.lock().await?, &id).await {
                tracing::warn!("changes {id}: {error}");
            }
        }
        Ok(store)
    }

    async fn recover(&self, store: &Store, lock: &files::Lock, id: &str) -> Result<()> {
        if !store.is_interrupted(id) {
            return Ok(());
        }
        let recovered = apply::recover(self.stockade().await?, store, lock, store.load(id).await?).await;
        recovered.map_err(|error| error.within("cannot finish or undo an apply that was interrupted"))
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.doing("use the stored changes")?
}
