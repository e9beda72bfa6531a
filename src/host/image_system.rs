//! What the sandbox of an image has of the system's files. The rest comes from the image.

use std::collections::BTreeSet;
use std::path::Path;

use crate::wire::{Access, HOME, Node, NodeKind, PROGRAMS, SetupRequest, WORKSPACE};

/// As in Docker, these are the sandbox's own, whatever the image has there.
const REPLACED: [&str; 3] = ["/etc/hosts", "/etc/hostname", "/etc/mtab"];

#[derive(Debug)]
pub(crate) struct ImageSystem {
    writable: Vec<Node>,
    /// With the usual writable folders too.
    read_only: Vec<Node>,
    /// The mount points, files and links of the setup layer.
    pub setup: SetupRequest,
}

impl ImageSystem {
    /// `system` is what a sandbox on the host's root has.
    pub fn new(system: &[Node]) -> Self {
        let is_beneath =
            |node: &Node, tops: &[&str]| tops.iter().any(|top| Path::new(&node.at).starts_with(top));
        let (mut writable, mut setup, mut folders) = (Vec::new(), SetupRequest::default(), BTreeSet::new());
        for node in system.iter().filter(|node| {
            is_beneath(node, &["/proc", "/dev", "/sys", PROGRAMS]) || is_beneath(node, &REPLACED)
        }) {
            let (at, mut node) = (node.at.to_string_lossy().into_owned(), node.clone());
            match &mut node.kind {
                NodeKind::File(text) => setup.files.push((at, text.clone())),
                NodeKind::Link(target) => setup.links.push((at, target.to_string_lossy().into())),
                NodeKind::Bind { access: Access::Device, .. } => {
                    setup.files.extend(at.starts_with("/dev/").then(|| (at, String::new())));
                    writable.push(node);
                }
                kind => {
                    if let (NodeKind::Tmpfs { mode }, PROGRAMS) = (kind, &*at) {
                        // A program's folder belongs to the user that it runs as.
                        *mode = 0o1777;
                    }
                    let above = Path::new(&at).ancestors().filter(|folder| folder.parent().is_some());
                    folders.extend(above.map(|folder| folder.to_string_lossy().into_owned()));
                    writable.push(node);
                }
            }
        }
        setup.folders = folders.into_iter().collect();
        let own = system.iter().filter(|node| is_beneath(node, &["/tmp", HOME, WORKSPACE]));
        Self { read_only: writable.iter().chain(own).cloned().collect(), writable, setup }
    }

    pub fn nodes(&self, is_read_only: bool) -> &[Node] {
        if is_read_only { &self.read_only } else { &self.writable }
    }
}
