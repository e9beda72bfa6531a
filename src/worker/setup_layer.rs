//! The layer that makes an image fit to be a sandbox's root: its mount points, its workspace and its user.
//!
//! It is made once and cached, so that a start writes nothing. It is built as an archive, so that the code which
//! applies an image's own layers also resolves these names.

use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags, ResolveFlags};
use tar::{EntryType, Header};

use super::layer;
use super::users::UserDatabase;
use crate::Error;
use crate::fs::stream::TransferError;
use crate::wire::layer::LayerRules;
use crate::wire::{Account, GUEST_ID, Ids, Setup, SetupRequest};

const ROOT: Ids = Ids { uid: 0, gid: 0 };
/// With one id, apt cannot switch to its own user for downloads, and stops when it notices.
const APT_SETTINGS: (&str, &str) = ("/etc/apt/apt.conf.d", "APT::Sandbox::User \"root\";\n");

pub(super) fn add(root: &File, request: &SetupRequest) -> Result<Setup, TransferError> {
    let mut layer = SetupLayer { root, archive: tar::Builder::new(Vec::new()) };
    let users = users_of(root)?;
    let (account, owner) = default_user(&users, request)?;
    for folder in &request.folders {
        layer.folder(folder, OFlags::NOFOLLOW, 0o755, ROOT)?;
    }
    layer.folder("/tmp", OFlags::empty(), 0o1777, ROOT)?;
    layer.folder(&request.workspace, OFlags::empty(), 0o755, owner)?;
    for (path, text) in &request.files {
        layer.file(path, text)?;
    }
    for (path, target) in &request.links {
        layer.archive.append_link(&mut header(EntryType::Symlink, 0o777, ROOT), relative(path), target)?;
    }
    if !users.has_uid(account.ids.uid) {
        let Account { ids: Ids { uid, gid }, name, home, .. } = &account;
        layer.folder(home, OFlags::empty(), 0o700, owner)?;
        layer.file(
            "/etc/passwd",
            &with_line(&users.passwd, &format!("{name}:x:{uid}:{gid}::{home}:/bin/sh")),
        )?;
        if account.ids != owner {
            layer.file("/etc/group", &with_line(&users.group, &format!("{name}:x:{gid}:")))?;
        }
    }
    if request.has_root && !request.has_all_ids && open_in(root, APT_SETTINGS.0, OFlags::DIRECTORY).is_ok() {
        layer.file(&format!("{}/00stockade", APT_SETTINGS.0), APT_SETTINGS.1)?;
    }
    let rules = LayerRules {
        max_bytes: 64 << 20,
        max_entries: 4096,
        keeps_owners: request.has_all_ids,
        keeps_modes: false,
        keeps_set_id: false,
    };
    Ok(Setup { account, owner, bytes: layer::apply(root, &layer.archive.into_inner()?[..], &rules)?.bytes })
}

pub(super) fn users_of(root: &File) -> Result<UserDatabase, Error> {
    UserDatabase::read(|name| open_in(root, &format!("/etc/{name}"), OFlags::NONBLOCK | OFlags::NOCTTY))
}

fn open_in(root: &File, path: &str, flags: OFlags) -> io::Result<File> {
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS | ResolveFlags::NO_XDEV;
    Ok(rustix::fs::openat2(root, path, flags | OFlags::CLOEXEC, Mode::empty(), resolve)?.into())
}

/// The user as it is called inside, and the image's ids whose files it owns.
fn default_user(users: &UserDatabase, request: &SetupRequest) -> Result<(Account, Ids), Error> {
    // With one id, root inside leaves no room for another user.
    let account = users.find(if request.has_root && !request.has_all_ids { "0:0" } else { &request.user })?;
    let owner = account.ids;
    if request.has_root || owner.uid != 0 {
        return Ok((account, owner));
    }
    let id = users
        .unused_id(GUEST_ID)
        .ok_or_else(|| Error::request("the image leaves no id for the sandbox's user"))?;
    Ok((
        Account { ids: Ids { uid: id, gid: id }, groups: Vec::new(), name: "sandbox".into(), ..account },
        owner,
    ))
}

struct SetupLayer<'a> {
    root: &'a File,
    archive: tar::Builder<Vec<u8>>,
}

impl SetupLayer<'_> {
    /// A folder that the image has already stays as it is.
    fn folder(&mut self, path: &str, flags: OFlags, mode: u32, owner: Ids) -> io::Result<()> {
        if open_in(self.root, path, flags | OFlags::PATH | OFlags::DIRECTORY).is_ok() {
            return Ok(());
        }
        self.archive.append_data(&mut header(EntryType::Directory, mode, owner), relative(path), io::empty())
    }

    fn file(&mut self, path: &str, text: &str) -> io::Result<()> {
        let mut header = header(EntryType::Regular, 0o644, ROOT);
        header.set_size(text.len() as u64);
        self.archive.append_data(&mut header, relative(path), text.as_bytes())
    }
}

fn header(kind: EntryType, mode: u32, owner: Ids) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_uid(owner.uid.into());
    header.set_gid(owner.gid.into());
    header.set_size(0);
    // Zip files hold no time before 1980, so Python refuses to pack an older folder.
    header.set_mtime(std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
    header
}

fn relative(path: &str) -> &str {
    path.trim_start_matches('/')
}

fn with_line(text: &str, line: &str) -> String {
    text.lines().chain([line]).flat_map(|line| [line, "\n"]).collect()
}
