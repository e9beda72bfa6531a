//! A mount namespace that holds the shared part of a tree. No guest is ever in it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

use crate::Result;
use crate::error::Context;
use crate::wire::{Channel, FromInit};

pub(in crate::jail) struct Template {
    pub namespace: OwnedFd,
    /// Of the host's files, when it was made.
    pub source_hash: u64,
}

/// What the launcher has for a plan's tree.
#[derive(Clone, Copy)]
pub(in crate::jail) enum TemplateMode<'a> {
    /// It expects no other sandbox of this tree.
    Skip,
    Create,
    Copy(&'a Template),
}

impl<'a> TemplateMode<'a> {
    pub fn namespace(self) -> Option<BorrowedFd<'a>> {
        match self {
            Self::Copy(template) => Some(template.namespace.as_fd()),
            _ => None,
        }
    }

    /// The kept template, unless one of its sources has been replaced.
    pub(super) fn template(self, source_hash: u64) -> Option<&'a Template> {
        match self {
            Self::Copy(template) if template.source_hash == source_hash => Some(template),
            _ => None,
        }
    }
}

/// Hands the present namespace to the launcher. Init must leave it before it adds anything.
pub(super) fn send_to_launcher(source_hash: u64, proc: BorrowedFd<'_>, launcher: &Channel) -> Result<()> {
    let namespace = rustix::fs::openat(proc, "self/ns/mnt", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    launcher
        .send(&FromInit::Template { source_hash }, &[namespace.doing("open the mount namespace")?.as_fd()])
        .doing("reach the launcher")
}
