//! Giving the guest's account another name, and with it another home folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Policy;
use crate::wire::{HOME, Node, NodeKind};

const USUAL_NAME: &str = "sandbox";

impl Policy {
    /// `tree` under this policy's [account name](Self::account). The usual home folder becomes a link to the new one,
    /// so venvs and snapshots keep their paths. A mount in the new one's place stays, and then nothing moves.
    pub(crate) fn with_account_in(&self, tree: Arc<[Node]>) -> Arc<[Node]> {
        let Some((name, home)) = self.account_name().zip(self.account_home()) else { return tree };
        let is_taken = tree.iter().any(|node| home.starts_with(&node.at));
        let mut renamed = BTreeMap::<PathBuf, _>::new();
        for Node { at, kind } in tree.iter() {
            let at = match Path::new(at).strip_prefix(HOME) {
                Ok(rest) if !is_taken => home.iter().chain(rest).collect(),
                _ => PathBuf::from(at),
            };
            let kind = match kind {
                NodeKind::File(text) if ["/etc/passwd", "/etc/group"].map(Path::new).contains(&&*at) => {
                    NodeKind::File(text.replace(USUAL_NAME, name))
                }
                other => other.clone(),
            };
            renamed.insert(at, kind);
        }
        renamed.entry(HOME.into()).or_insert(NodeKind::Link(home.into()));
        renamed.into_iter().map(|(at, kind)| Node { at: at.into(), kind }).collect()
    }
}
