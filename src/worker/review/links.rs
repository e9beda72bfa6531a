//! Finding the new links that would lead the host out of the reviewed folder.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};

use super::host;
use crate::wire::review::{Index, State};

/// The most links followed in one path, as in the kernel.
const MAX_LINKS: usize = 40;
/// A guest chooses how long its links take to follow. Past either of these, a link counts as leading out.
const MAX_STEPS_FOR_ONE: usize = 512;
const MAX_STEPS: usize = 1_000_000;

pub(super) fn mark_those_that_lead_out(index: &mut Index) {
    let mut left = MAX_STEPS;
    for number in 0..index.entries.len() {
        let entry = &index.entries[number];
        let State::Link(target) = &entry.after else { continue };
        let once_applied = |path: &Path| match index.find(path).map(|found| &index.entries[found].after) {
            Some(State::Link(target)) => Some(target.clone()),
            Some(_) => None,
            None => on_host(path),
        };
        // It may be applied with the other changes, or without them.
        let (link, target) = (Path::new(&entry.path), Path::new(target));
        let allowed = left.min(MAX_STEPS_FOR_ONE);
        let mut steps = allowed;
        let is_out = leads_out(link, target, &once_applied, &mut steps)
            || leads_out(link, target, &on_host, &mut steps);
        index.entries[number].leads_out = is_out;
        left -= allowed - steps;
    }
}

fn on_host(path: &Path) -> Option<OsString> {
    let target = rustix::fs::readlinkat(host::folder(path.parent()?).ok()??, path.file_name()?, Vec::new());
    Some(OsString::from_vec(target.ok()?.into_bytes()))
}

/// A `..` after a name counts as leading out, since a later change could make that name a link.
fn leads_out(
    link: &Path,
    target: &Path,
    target_at: &dyn Fn(&Path) -> Option<OsString>,
    steps: &mut usize,
) -> bool {
    let (mut place, mut rest) = (link.to_owned(), target.to_owned());
    'links: for _ in 0..MAX_LINKS {
        place.pop();
        let (mut parts, mut has_name) = (rest.components(), false);
        while let Some(part) = parts.next() {
            let Some(left) = steps.checked_sub(1) else { return true };
            *steps = left;
            match part {
                Component::CurDir => {}
                Component::ParentDir if !has_name && place.iter().count() > 1 => _ = place.pop(),
                Component::Normal(name) => {
                    place.push(name);
                    has_name = true;
                    if let Some(next) = target_at(&place) {
                        rest = PathBuf::from(next).join(parts.as_path());
                        continue 'links;
                    }
                }
                _ => return true,
            }
        }
        return false;
    }
    // A loop leads nowhere.
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_leads_out_by_itself_or_through_others() {
        let links = [("0/here", "."), ("0/etc", "/etc"), ("0/a/up", ".."), ("0/loop", "loop")];
        let target_at = |path: &Path| links.iter().find(|(at, _)| path == *at).map(|(_, to)| to.into());
        let is_out = |target: &&str| {
            leads_out("0/a/link".as_ref(), target.as_ref(), &target_at, &mut { MAX_STEPS_FOR_ONE })
        };
        let inside = ["b", "./b/c", "..", "../b", "up/here/a", "../loop"];
        assert_eq!(inside.into_iter().find(is_out), None);
        let outside = ["/", "../..", "../etc/passwd", "up/..", "up/etc", "../here/..", "b/../c"];
        assert_eq!(outside.into_iter().find(|target| !is_out(target)), None);
        assert!(is_out(&&*"a/".repeat(MAX_STEPS_FOR_ONE + 1)));
    }
}
