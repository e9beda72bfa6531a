//! Builds the sandbox's file tree from the plan and makes it the root.
//!
//! Most of a tree is read-only and the same for every sandbox of a plan. Under root, the launcher can keep
//! that part as a [`Template`], of which init takes a copy. What can be written is always made anew.

mod disk;
mod image;
mod limit_files;
mod per_sandbox;
mod review;
mod template;
mod tree;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use per_sandbox::SandboxMounts;
use rustix::io::Errno;
use rustix::mount::UnmountFlags;
pub(super) use template::{Template, TemplateMode};
use tree::RootTree;

use super::landlock::{LandlockRules, PathRights};
use super::layer_switch::{TestLayer, is_off};
use super::mounts::{self, NODEV, NOEXEC, READ_ONLY};
use super::namespaces;
use super::uids::HostIds;
use crate::error::diagnosis::{ALLOW_MOUNTS, SettingUp, layer_error, mount_error, shortage_error};
use crate::error::{Context, Origin};
use crate::wire::{
    Access, Channel, ImagePurpose, LimitFiles, Node, NodeKind, Plan, has_mount_inside_bind, hash_sources,
    partition_nodes,
};
use crate::{Error, Layer, Result};

/// Enters a new mount namespace whose root is the plan's tree, and grants each node in `rules`. Returns the
/// disk, and the files that show the limits.
pub(super) fn enter(
    plan: &Plan,
    host_ids: Option<HostIds>,
    (template_mode, launcher): (TemplateMode<'_>, &Channel),
    rules: &mut LandlockRules,
) -> Result<(OwnedFd, LimitFiles)> {
    let (common, per_sandbox) = partition_nodes(&plan.nodes);
    let may_use_template =
        !matches!(template_mode, TemplateMode::Skip) && !has_mount_inside_bind(common.iter().copied());
    let source_hash = may_use_template.then(|| hash_sources(&plan.nodes));
    let template = source_hash.and_then(|source_hash| template_mode.template(source_hash));
    if template.is_none() {
        namespaces::unshare_mounts()?;
    }
    // Host paths are all opened before the staging mounts can hide or join any of them.
    let mut per_sandbox = SandboxMounts::new(plan, per_sandbox, host_ids)?;
    let tree = match (template, source_hash) {
        (Some(template), _) => enter_template_copy(Some(template), &common, rules)?,
        (None, Some(source_hash)) => {
            pivot_root(&build_common(&common, &mut per_sandbox, &mut LandlockRules::new(None)?)?)?;
            // Init leaves this namespace for a copy before it attaches anything of its own, so the template
            // never holds one sandbox's writable mounts.
            template::send_to_launcher(source_hash, per_sandbox.proc(), launcher)?;
            enter_template_copy(None, &common, rules)?
        }
        (None, None) => build_common(&common, &mut per_sandbox, rules)?,
    };
    let files = per_sandbox.attach_all(&tree, rules)?;
    if is_off(TestLayer::Mounts) {
        mounts::attach(per_sandbox.proc(), &tree.root).doing("show /proc")?;
    } else if source_hash.is_none() {
        pivot_root(&tree)?;
    }
    Ok((per_sandbox.into_disk(), files))
}

/// A tree with the shared nodes, and a place for each of the others. It is read-only, unless it is an image.
fn build_common(
    nodes: &[&Node],
    per_sandbox: &mut SandboxMounts<'_>,
    rules: &mut LandlockRules,
) -> Result<RootTree> {
    let sources = nodes.iter().map(|node| clone_bind_source(node)).collect::<Result<Vec<_>>>()?;
    let tree = per_sandbox.stage()?;
    let rights = match per_sandbox.image_purpose() {
        Some(ImagePurpose::Root { is_read_only: false, .. }) => PathRights::Tmpfs,
        Some(ImagePurpose::Root { .. }) => PathRights::Host(Access::Read),
        _ => PathRights::List,
    };
    rules.grant(&tree.root, rights)?;
    for (node, source) in nodes.iter().zip(sources) {
        let added = tree.add_node(node, source, None).map_err(|cause| mount_error(&node.at, &cause))?;
        added.map_or(Ok(()), |added| rules.grant(added, rights_of(node)))?;
    }
    per_sandbox.create_mount_points(&tree)?;
    if !matches!(rights, PathRights::Tmpfs) {
        mounts::set_read_only(&tree.root).setting_up(Layer::Root, "make the root read-only", ALLOW_MOUNTS)?;
    }
    Ok(tree)
}

/// Enters a private copy of the template, or of the present namespace, which has just become one.
fn enter_template_copy(
    template: Option<&Template>,
    nodes: &[&Node],
    rules: &mut LandlockRules,
) -> Result<RootTree> {
    namespaces::copy_mounts(template.map(|template| template.namespace.as_fd()))?;
    let tree = mounts::open_source("/".as_ref()).and_then(RootTree::new).doing("open the new root")?;
    rules.grant(&tree.root, PathRights::List)?;
    // A template's own folders hold nothing but its nodes and cannot change, so one rule on such a folder stands for
    // those of all the read-only nodes in it.
    let mut places = Vec::new();
    for node in nodes.iter().filter(|node| !matches!(node.kind, NodeKind::Link(_))) {
        let (at, rights) = (Path::new(&node.at), rights_of(node));
        let top = at.ancestors().filter(|folder| folder.parent().is_some()).last();
        places.push((top.filter(|_| rights == PathRights::Host(Access::Read)).unwrap_or(at), rights));
    }
    places.dedup();
    for (at, rights) in places {
        rules.grant(tree.open(at).map_err(|cause| mount_error(at.as_os_str(), &cause.into()))?, rights)?;
    }
    Ok(tree)
}

fn pivot_root(tree: &RootTree) -> Result<()> {
    let pivot = || -> io::Result<()> {
        rustix::process::fchdir(&tree.root)?;
        // With both at ".", the old root lands on top of the new one and needs no folder.
        rustix::process::pivot_root(".", ".")?;
        rustix::mount::unmount(".", UnmountFlags::DETACH)?;
        // A lookup of "/.." crosses into any mount that is still stacked on the root. So this checks that the
        // host's tree is gone.
        if rustix::fs::stat("/..")?.st_dev == tree.device { Ok(()) } else { Err(Errno::BUSY.into()) }
    };
    pivot().setting_up(
        Layer::Root,
        "enter the new root",
        "run from a mounted root, not a chroot or an initramfs",
    )
}

/// A detached, locked-down copy of a bind's source.
fn clone_bind_source(node: &Node) -> Result<Option<OwnedFd>> {
    let NodeKind::Bind { source, access, .. } = &node.kind else { return Ok(None) };
    let opened = mounts::open_source(source).map_err(|cause| {
        shortage_error("open a mount's source", &cause)
            .unwrap_or_else(|| Error::file("mount", source, cause).with_origin(Origin::Mount))
    })?;
    let flags = match access {
        Access::Read | Access::Review => READ_ONLY | NODEV,
        Access::Write => NODEV,
        Access::Device => READ_ONLY | NOEXEC,
    };
    let mount =
        mounts::clone_tree(opened).and_then(|mount| mounts::restrict(&mount, flags).map(|()| Some(mount)));
    mount.map_err(|cause| layer_error(Layer::Root, &format!("bind {source:?}"), &cause, ALLOW_MOUNTS))
}

fn rights_of(node: &Node) -> PathRights {
    match node.kind {
        NodeKind::Bind { access, .. } => PathRights::Host(access),
        NodeKind::Tmpfs { .. } => PathRights::Tmpfs,
        NodeKind::Proc => PathRights::Proc,
        NodeKind::Devpts => PathRights::Host(Access::Device),
        NodeKind::File(_) | NodeKind::Link(_) | NodeKind::Limits | NodeKind::Upper(_) => {
            PathRights::Host(Access::Read)
        }
    }
}
