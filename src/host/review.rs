//! What a policy's reviewed folders add to a sandbox's tree, and what they need of this host.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::Origin;
use crate::wire::review::UPPERS;
use crate::wire::{Access, NodeKind};
use crate::{Error, Policy, Result};

const MAX_REVIEWED: usize = 16;

impl Policy {
    pub(super) fn add_uppers(&self, tree: &mut BTreeMap<PathBuf, NodeKind>) -> Result<()> {
        let sources = Vec::from_iter(tree.values().filter_map(|kind| match kind {
            NodeKind::Bind { source, access: Access::Review, .. } => Some(PathBuf::from(source)),
            _ => None,
        }));
        if sources.is_empty() {
            return Ok(());
        }
        if sources.len() > MAX_REVIEWED {
            return Err(Error::too_large(format!("a policy has at most {MAX_REVIEWED} reviewed folders"))
                .with_hint("Name a parent folder"));
        }
        if self.has_expiry() {
            return Err(Error::policy(
                "a sandbox that stops by itself would lose the changes that it holds back",
            )
            .with_hint("Remove sandbox.lifetime and sandbox.idle_timeout, and use limits.timeout"));
        }
        if let Some(at) = tree.keys().find(|at| at.starts_with(UPPERS) || Path::new(UPPERS).starts_with(at)) {
            return Err(Error::policy(format!("cannot mount at {at:?}: a review needs {UPPERS}"))
                .with_hint("Give another place, as PATH:AT"));
        }
        for kind in tree.values() {
            if let NodeKind::Bind { source: writable, access: Access::Write, .. } = kind
                && let Some(source) = sources.iter().find(|source| source.starts_with(writable))
            {
                return Err(Error::policy(format!(
                    "cannot review {source:?}: the guest could write it at once, through {writable:?}"
                ))
                .with_hint("Review that folder too, or mount it read-only"));
            }
        }
        let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        for (number, source) in sources.iter().enumerate() {
            check(source, &sources[..number], &mounts)?;
            tree.insert(Path::new(UPPERS).join(number.to_string()), NodeKind::Upper(number));
        }
        Ok(())
    }
}

fn check(source: &Path, others: &[PathBuf], mountinfo: &[u8]) -> Result<()> {
    let refuse = |why: &str, hint: &str| {
        Err(Error::policy(format!("cannot review {source:?}: {why}"))
            .with_hint(hint)
            .with_origin(Origin::Mount))
    };
    if !source.is_dir() {
        return refuse("it is not a folder", "Name the folder that holds it");
    }
    if let Some(other) = others.iter().find(|other| other.starts_with(source) || source.starts_with(other)) {
        return refuse(&format!("it overlaps {other:?}, which is reviewed too"), "Name only the outer one");
    }
    // An overlay shows one filesystem, so the guest would see what that mount covers.
    match mount_points(mountinfo).find(|point| point != source && point.starts_with(source)) {
        Some(point) => {
            refuse(&format!("the host has a mount inside it, at {point:?}"), "Name a folder without one")
        }
        None => Ok(()),
    }
}

fn mount_points(mountinfo: &[u8]) -> impl Iterator<Item = PathBuf> {
    let fields =
        mountinfo.split(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    fields.map(|field| {
        // Each backslash starts an escape of three octal digits.
        let mut parts = field.split(|byte| *byte == b'\\');
        let mut path = parts.next().unwrap_or_default().to_vec();
        for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
            path.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
            path.extend(rest);
        }
        std::ffi::OsStr::from_bytes(&path).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_inside_the_folder_is_found_whatever_its_name() {
        let mounts = b"1 0 8:1 / / rw - ext4 a rw\n2 1 0:9 / /tmp/a\\040b\\134c rw - tmpfs b rw\n";
        let error = check("/tmp".as_ref(), &[], mounts).unwrap_err();
        assert!(error.cause().ends_with(r#"a mount inside it, at "/tmp/a b\\c""#), "{error}");
        assert_eq!(check("/usr".as_ref(), &[], mounts), Ok(()));
    }
}
