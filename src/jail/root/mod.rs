//! Builds the sandbox's file tree from the plan and makes it the root.
//!
//! Most of a tree is read-only and the same for every sandbox of a plan. Under root, the launcher can keep
//! that part as a [`Template`], of which init takes a copy. What can be written is always made anew.

mod own;
mod template;
mod tree;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use own::Own;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
pub(super) use template::{Reuse, Template};
use tree::Tree;

use super::landlock::{Grant, Rules};
use super::mounts::{self, NO_DEVICES, NO_EXEC, READ_ONLY};
use super::namespaces;
use super::shortage::{self, SettingUp};
use super::switch::{Wall, is_off};
use crate::error::Context;
use crate::wire::{Access, Channel, Node, NodeKind, Plan, has_mount_on_host};
use crate::{Error, Layer, Result};

const CHECK_HOST: &str = "let this process make mounts (see docs/getting-started/host-setup.md)";

/// Enters a new mount namespace whose root is the plan's tree, and grants each node in `rules`. Returns the
/// writable tmpfs.
pub(super) fn enter(
    plan: &Plan,
    host_uid: Option<u32>,
    (reuse, launcher): (Reuse<'_>, &Channel),
    rules: &mut Rules,
) -> Result<OwnedFd> {
    let (shared, own) = divide(&plan.nodes);
    let may_reuse = !matches!(reuse, Reuse::Never) && !has_mount_on_host(shared.iter().copied());
    let stamp = may_reuse.then(|| template::stamp(&plan.nodes));
    let template = stamp.and_then(|stamp| reuse.template(stamp));
    if template.is_none() {
        namespaces::private_mounts()?;
    }
    // Host paths are all opened before the staging mounts can hide or join any of them.
    let mut own = Own::new(plan, own, host_uid)?;
    let tree = match (template, stamp) {
        (Some(template), _) => copy_of(Some(template), &shared, rules)?,
        (None, Some(stamp)) => {
            swap_root(&build_shared(&shared, &mut own, &mut Rules::new(None)?)?)?;
            template::offer(stamp, own.proc(), launcher)?;
            copy_of(None, &shared, rules)?
        }
        (None, None) => build_shared(&shared, &mut own, rules)?,
    };
    own.place(&tree, rules)?;
    if is_off(Wall::Mounts) {
        mounts::attach(own.proc(), &tree.top).doing("show /proc")?;
    } else if stamp.is_none() {
        swap_root(&tree)?;
    }
    Ok(own.into_scratch())
}

/// The nodes that are the same in every sandbox, and those that are one sandbox's or lie beneath such a one.
fn divide(nodes: &[Node]) -> (Vec<&Node>, Vec<&Node>) {
    let mut own_top: Option<&Path> = None;
    nodes.iter().partition(|node| {
        let is_shared = matches!(
            node.kind,
            NodeKind::Bind { access: Access::Read | Access::Device, idmap: false, .. }
                | NodeKind::File(_)
                | NodeKind::Link(_)
        );
        // Each folder comes just before what is beneath it.
        own_top = own_top
            .filter(|top| Path::new(&node.at).starts_with(top))
            .or((!is_shared).then_some(node.at.as_ref()));
        own_top.is_none()
    })
}

/// A read-only tree with the shared nodes, and a place for each of the others.
fn build_shared(nodes: &[&Node], own: &mut Own<'_>, rules: &mut Rules) -> Result<Tree> {
    let sources = nodes.iter().map(|node| copy_source(node)).collect::<Result<Vec<_>>>()?;
    let tree = mounts::new("tmpfs", &[("mode", "755")], NO_DEVICES).and_then(Tree::new);
    let tree = tree.setting_up(Layer::Root, "make a tmpfs", CHECK_HOST)?;
    own.stage_beneath(&tree.top).setting_up(Layer::Root, "attach the new root", CHECK_HOST)?;
    rules.grant(&tree.top, Grant::List)?;
    for (node, source) in nodes.iter().zip(sources) {
        let placed = tree.place(node, source, None).map_err(|cause| misplaced(node, cause))?;
        placed.map_or(Ok(()), |placed| rules.grant(placed, grant_of(node)))?;
    }
    own.make_places(&tree)?;
    mounts::freeze(&tree.top).setting_up(Layer::Root, "make the root read-only", CHECK_HOST)?;
    Ok(tree)
}

/// Enters a private copy of the template, or of the present namespace, which has just become one.
fn copy_of(template: Option<&Template>, nodes: &[&Node], rules: &mut Rules) -> Result<Tree> {
    namespaces::copy_mounts(template.map(|template| template.namespace.as_fd()))?;
    let tree = mounts::open_source("/".as_ref()).and_then(Tree::new).doing("open the new root")?;
    rules.grant(&tree.top, Grant::List)?;
    for node in nodes.iter().filter(|node| !matches!(node.kind, NodeKind::Link(_))) {
        rules.grant(
            tree.open(node.at.as_ref()).map_err(|cause| misplaced(node, cause.into()))?,
            grant_of(node),
        )?;
    }
    Ok(tree)
}

fn swap_root(tree: &Tree) -> Result<()> {
    let pivot = || -> io::Result<()> {
        rustix::process::fchdir(&tree.top)?;
        // With both at ".", the old root lands on top of the new one and needs no folder.
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        // ".." steps onto anything still stacked there.
        if rustix::fs::stat("/..")?.st_dev == tree.device { Ok(()) } else { Err(Errno::BUSY.into()) }
    };
    pivot().setting_up(
        Layer::Root,
        "enter the new root",
        "run from a mounted root, not a chroot or an initramfs",
    )
}

/// A detached, locked-down copy of a bind's source.
fn copy_source(node: &Node) -> Result<Option<OwnedFd>> {
    let NodeKind::Bind { source, access, .. } = &node.kind else { return Ok(None) };
    let opened = mounts::open_source(source).map_err(|cause| {
        shortage::error("open a mount's source", &cause)
            .unwrap_or_else(|| Error::file("mount", source, cause))
    })?;
    let flags = match access {
        Access::Read => READ_ONLY | NO_DEVICES,
        Access::Write => NO_DEVICES,
        Access::Device => READ_ONLY | NO_EXEC,
    };
    let mount = mounts::copy(opened).and_then(|mount| mounts::restrict(&mount, flags).map(|()| Some(mount)));
    mount.map_err(|cause| {
        shortage::or_unavailable(Layer::Root, &format!("bind {source:?}"), &cause, CHECK_HOST)
    })
}

fn grant_of(node: &Node) -> Grant {
    match node.kind {
        NodeKind::Bind { access, .. } => Grant::Host(access),
        NodeKind::Scratch { .. } => Grant::Scratch,
        NodeKind::Proc => Grant::Proc,
        NodeKind::Terminals => Grant::Host(Access::Device),
        NodeKind::File(_) | NodeKind::Link(_) => Grant::Host(Access::Read),
    }
}

fn misplaced(node: &Node, cause: io::Error) -> Error {
    let at = &node.at;
    let why = match Errno::from_io_error(&cause) {
        Some(Errno::NOENT) => "it is inside a host folder that lacks it. Make it there first",
        Some(Errno::LOOP) => "that path goes through a link. Choose a path that does not",
        Some(Errno::NOTDIR | Errno::ISDIR | Errno::INVAL) => {
            "a file mounts only on a file, and a folder on a folder"
        }
        _ => return shortage::or_unavailable(Layer::Root, &format!("set up {at:?}"), &cause, CHECK_HOST),
    };
    Error::policy(format!("cannot mount at {at:?}: {why}"))
}
