//! Looking a user up in `/etc/passwd` and `/etc/group`, and becoming that user.
//!
//! An image's author or a guest wrote those files. The C library is not asked, since it would load their modules.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;

use nix::unistd::{Gid, Uid, getgid, getuid, setgroups, setresgid, setresuid};

use crate::fs::open::check_regular;
use crate::wire::{Account, HOME, IMAGE_IDS, Ids, User};
use crate::{Error, Result};

const MAX_FILE: u64 = 4 << 20;
const MAX_NAME: usize = 255;
const MAX_GROUPS: usize = 256;
/// A longer line is skipped, which bounds a name and a home folder.
const MAX_LINE: usize = 4000;

#[derive(Default)]
pub(super) struct UserDatabase {
    pub passwd: String,
    pub group: String,
}

impl UserDatabase {
    /// `open` gives a file of `/etc` by its name, and must not wait on a FIFO. A missing one counts as empty.
    pub fn read(open: impl Fn(&str) -> io::Result<File>) -> Result<Self> {
        let read = |name| {
            let mut bytes = Vec::new();
            let read = open(name).and_then(|file| {
                check_regular(&file.metadata()?)?;
                file.take(MAX_FILE + 1).read_to_end(&mut bytes)
            });
            match read {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                    Err(Error::file("read", format!("/etc/{name}"), cause))
                }
                _ if bytes.len() as u64 > MAX_FILE => {
                    Err(Error::too_large(format!("the sandbox's /etc/{name} is over 4 MiB")))
                }
                _ => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            }
        };
        Ok(Self { passwd: read("passwd")?, group: read("group")? })
    }

    pub fn of_sandbox() -> Result<Self> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        Self::read(|name| File::options().read(true).custom_flags(flags).open(format!("/etc/{name}")))
    }

    /// An id with no entry, or with an overlong name, is shown as a number.
    pub fn names_of(&self, uid: u32, gid: u32) -> (String, String) {
        let name = |text, id: u32| {
            let entry = find_entry(text, &id.to_string()).filter(|entry| entry[0].len() <= MAX_NAME);
            entry.map_or_else(|| id.to_string(), |entry| entry[0].to_owned())
        };
        (name(&self.passwd, uid), name(&self.group, gid))
    }

    /// Finds `NAME|UID[:GROUP|GID]`. As in Docker, a uid needs no entry, and its group is then 0.
    pub fn find(&self, spec: &str) -> Result<Account> {
        let (user, group) = spec.split_once(':').map_or((spec, None), |(user, group)| (user, Some(group)));
        let unknown = |what, name: &str| {
            Error::request(format!("the sandbox has no {what} {name:?}"))
                .with_field("user")
                .with_hint(format!("Name a {what} that it has, or give an id below {IMAGE_IDS}"))
        };
        let entry = find_entry(&self.passwd, user);
        let uid = id(entry.as_ref().map_or(user, |entry| entry[2]))
            .or((user == "root").then_some(0))
            .ok_or_else(|| unknown("user", user))?;
        let gid = match group {
            Some(group) => id(find_entry(&self.group, group).map_or(group, |entry| entry[2]))
                .ok_or_else(|| unknown("group", group))?,
            None => entry.as_ref().and_then(|entry| id(entry[3])).unwrap_or(0),
        };
        let (name, home) = if uid == 0 { ("root", "/root") } else { ("sandbox", HOME) };
        let name = entry.as_ref().map_or(name, |entry| entry[0]);
        let home = entry
            .as_ref()
            .and_then(|entry| entry.get(5).copied())
            .filter(|home| home.starts_with('/'))
            .unwrap_or(home);
        let is_member =
            |entry: &Vec<&str>| group.is_none() && entry[3].split(',').any(|member| member == name);
        let groups = entries(&self.group)
            .filter(is_member)
            .filter_map(|entry| id(entry[2]))
            .take(MAX_GROUPS)
            .collect();
        Ok(Account { ids: Ids { uid, gid }, groups, name: name.into(), home: home.into() })
    }

    pub fn has_uid(&self, uid: u32) -> bool {
        find_entry(&self.passwd, &uid.to_string()).is_some()
    }

    /// The lowest id from `first` up that no user or group has.
    pub fn unused_id(&self, first: u32) -> Option<u32> {
        let used = entries(&self.passwd).chain(entries(&self.group)).filter_map(|entry| id(entry[2]));
        let used = std::collections::HashSet::<u32>::from_iter(used);
        (first..IMAGE_IDS).find(|id| !used.contains(id))
    }
}

/// The fields of each line that has at least four.
fn entries(text: &str) -> impl Iterator<Item = Vec<&str>> {
    let lines =
        text.lines().filter(|line| line.len() <= MAX_LINE && !line.contains('\0') && !line.starts_with('#'));
    lines.map(|line| Vec::from_iter(line.split(':'))).filter(|fields| fields.len() >= 4)
}

/// A number is always an id, so that an entry named "1000" cannot give that user uid 0.
fn find_entry<'a>(text: &'a str, wanted: &str) -> Option<Vec<&'a str>> {
    let number = wanted.parse::<u32>().ok();
    entries(text).find(|entry| if number.is_some() { id(entry[2]) == number } else { entry[0] == wanted })
}

fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id < IMAGE_IDS)
}

impl User {
    pub(super) fn look_up(self) -> Result<Account> {
        match self {
            Self::Known(account) => Ok(account),
            Self::Named(spec) => UserDatabase::of_sandbox()?.find(&spec),
        }
    }
}

/// A user other than root is left with no capability.
pub(super) fn switch_to(account: &Account) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(account.ids.uid), Gid::from_raw(account.ids.gid));
    // The ids are read back, since with one id these calls fail even for the present user, or succeed and do nothing.
    let _ = setgroups(&Vec::from_iter(account.groups.iter().copied().map(Gid::from_raw)));
    let _ = setresgid(gid, gid, gid).and_then(|()| setresuid(uid, uid, uid));
    if (getuid(), getgid()) == (uid, gid) {
        return Ok(());
    }
    Err(Error::request(format!("cannot run as {:?}: this sandbox has only one user", account.name))
        .with_field("user")
        .with_hint("Other users take an image, image.allow_root in the policy, and a host where Stockade runs as root"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_are_found_by_name_or_id_as_docker_finds_them() {
        let users = UserDatabase {
            passwd: "# x\r\nbroken\n7:x:0:0::/:\napp:x:501:20::/srv/app:/bin/sh\r\nbig:x:70000:0::/:\n"
                .into(),
            group: "staff:x:20:\naudio:x:29:other,app\r\nbusy:x:1000:\n".into(),
        };
        let found = |spec| users.find(spec).ok().map(|it| (it.ids.uid, it.ids.gid, it.groups, it.home));
        assert_eq!(found("app"), Some((501, 20, vec![29], "/srv/app".into())));
        assert_eq!(found("501"), found("app"));
        assert_eq!(found("app:audio"), Some((501, 29, vec![], "/srv/app".into())));
        assert_eq!(found("7:9"), Some((7, 9, vec![], HOME.into())));
        assert_eq!(found("root"), Some((0, 0, vec![], "/root".into())));
        assert_eq!(["nobody", "big", "70000", "app:none"].map(found), [const { None }; 4]);
        assert_eq!(users.unused_id(1000), Some(1001));
    }
}
