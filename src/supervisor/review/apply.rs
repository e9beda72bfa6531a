//! One apply from its check to its clean-up, with the journal written ahead of each step.

use std::os::fd::AsFd;
use std::path::Path;

use super::collect::Workers;
use super::files::{Journal, Lock, Phase, Store, StoredSet};
use crate::error::Context;
use crate::fs::record;
use crate::wire::Access;
use crate::wire::review::{ApplyStep, Index, ReviewCall, Transaction};
use crate::{Error, ErrorCode, Result, Stockade};

struct Apply<'a> {
    workers: Workers,
    store: &'a Store,
    lock: &'a Lock,
    set: StoredSet,
    transaction: Transaction,
}

pub(super) async fn selected(
    stockade: &Stockade,
    store: &Store,
    lock: &Lock,
    set: StoredSet,
    selected: Vec<bool>,
) -> Result<()> {
    check_obstacles(&set.record.index, &selected)?;
    let token = getrandom::u64().doing("name the temporary files")?;
    let transaction = Transaction { token, selected, unlocked: Vec::new() };
    let mut apply = Apply::new(stockade, store, lock, set, transaction).await?;
    let outcome = apply.run().await;
    apply.workers.stop().await;
    outcome
}

/// Finishes the open transaction if all of it is in place, and otherwise undoes it.
pub(super) async fn recover(stockade: &Stockade, store: &Store, lock: &Lock, set: StoredSet) -> Result<()> {
    let Some((phase, transaction)) = set.journal.open.clone() else { return Ok(()) };
    let verb = if phase == Phase::Committed { "finishing" } else { "undoing" };
    tracing::warn!("{verb} an apply of the changes {} that was interrupted", set.record.id);
    let mut apply = Apply::new(stockade, store, lock, set, transaction).await?;
    let outcome = apply.close().await;
    apply.workers.stop().await;
    outcome
}

fn check_obstacles(index: &Index, selected: &[bool]) -> Result<()> {
    let entries = index.entries.iter().zip(selected).filter(|(_, is_selected)| **is_selected);
    let mut blocked = entries.filter_map(|(entry, _)| Some((entry, entry.obstacle?)));
    let Some((entry, obstacle)) = blocked.next() else { return Ok(()) };
    let others = Some(blocked.count()).filter(|count| *count > 0).map(|count| format!(" and {count} more"));
    let (path, others) = (index.host_path(entry.path.as_ref()), others.unwrap_or_default());
    Err(Error::new(ErrorCode::Conflict, format!("cannot apply {path:?}{others}: {}", obstacle.text()))
        .with_hint("Apply only the other paths, or discard the changes and run again"))
}

impl<'a> Apply<'a> {
    async fn new(
        stockade: &Stockade,
        store: &'a Store,
        lock: &'a Lock,
        set: StoredSet,
        transaction: Transaction,
    ) -> Result<Self> {
        let index = &set.record.index;
        let entries =
            index.entries.iter().zip(&transaction.selected).filter(|(_, is_selected)| **is_selected);
        let mut numbers = Vec::from_iter(entries.map(|(entry, _)| record::split(entry.path.as_ref()).0));
        numbers.dedup();
        let folders = Vec::from_iter(numbers.into_iter().map(|number| (number, &index.folders[number])));
        for folder in folders.iter().map(|(_, folder)| Path::new(folder)) {
            if !folder.canonicalize().is_ok_and(|real| real == folder && real.is_dir()) {
                let cause = format!("the host has moved or replaced the folder {folder:?} since the run");
                return Err(
                    Error::new(ErrorCode::Conflict, cause).with_hint("Put it back, or discard the changes")
                );
            }
        }
        Ok(Self {
            workers: Workers::start(stockade, folders, Access::Write).await?,
            store,
            lock,
            set,
            transaction,
        })
    }

    async fn run(&mut self) -> Result<()> {
        self.transaction.unlocked = self.step(ApplyStep::Check).await?;
        let committed = self.commit().await;
        match (committed, self.close().await) {
            (Ok(()), closed) => {
                closed.map_err(|error| error.within("the changes are applied, but not cleaned up"))
            }
            (Err(error), Ok(())) => Err(error),
            (Err(error), Err(cause)) => {
                Err(error.adding(format_args!("Undoing it failed too: {}", cause.cause())))
            }
        }
    }

    async fn commit(&mut self) -> Result<()> {
        self.enter(Phase::Staging).await?;
        self.step(ApplyStep::Stage).await?;
        self.enter(Phase::Committing).await?;
        self.step(ApplyStep::Commit).await?;
        self.enter(Phase::Committed).await
    }

    /// Ends the transaction from the phase that the journal has.
    async fn close(&mut self) -> Result<()> {
        let Some((phase, _)) = self.set.journal.open else { return Ok(()) };
        if phase == Phase::Committing {
            self.step(ApplyStep::Revert).await?;
            self.enter(Phase::Staging).await?;
        }
        let is_committed = phase == Phase::Committed;
        let cleaned = self.step(if is_committed { ApplyStep::Finish } else { ApplyStep::Abandon }).await;
        // What this user may not remove now, or what is in the way, would stop a later try too.
        if cleaned
            .as_ref()
            .is_err_and(|error| !matches!(error.code(), ErrorCode::PermissionDenied | ErrorCode::Conflict))
        {
            return cleaned.map(drop);
        }
        let before = self.set.journal.applied.iter().zip(&self.transaction.selected);
        let applied = Vec::from_iter(before.map(|(was, is_selected)| *was || is_committed && *is_selected));
        match applied.contains(&false) {
            true => self.store.write_journal(&self.set.record.id, &Journal { applied, open: None }).await?,
            false => self.store.remove(&self.set.record.id)?,
        }
        cleaned.map(drop)
    }

    async fn enter(&mut self, phase: Phase) -> Result<()> {
        let journal = Journal { open: Some((phase, self.transaction.clone())), ..self.set.journal.clone() };
        self.store.write_journal(&self.set.record.id, &journal).await?;
        self.set.journal = journal;
        Ok(())
    }

    async fn step(&self, step: ApplyStep) -> Result<Vec<(std::ffi::OsString, u32)>> {
        let fds = [self.set.record.file.as_fd(), self.lock.0.as_fd()];
        let channel = self.workers.call(ReviewCall::Apply(step), &self.transaction, &fds).await?;
        let answer = channel.receive().doing("read a worker's answer")?;
        answer.map(|answer| answer.message).ok_or("there is none").doing("read a worker's answer")
    }
}
