//! Chooses the node for new work. It stays on the node that got the request, unless another is clearly better.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};
use stockade::Result;

use super::Cluster;
use super::membership::NodeStatus;
use super::peers::Peer;
use super::postgres::{column, count, params};
use crate::service::database::signed;
use crate::service::tenants::{Tenant, share_of_sandboxes};
use crate::service::{Service, lock};

/// How many images a node tells the others about.
const MAX_IMAGES: usize = 64;
/// Idle sandboxes reserve next to nothing, so one client's would otherwise all go to the node that it is connected to.
const MAX_IMBALANCE: u64 = 8;

pub(crate) struct NewWork {
    pub tenant: Arc<Tenant>,
    /// What one command of its policy reserves.
    pub memory: u64,
    /// From [`image_hash`].
    pub image: Option<i64>,
    pub is_sandbox: bool,
}

/// The images that this node has used, the most recent first.
#[derive(Default)]
pub(crate) struct RecentImages(Mutex<VecDeque<i64>>);

/// Each tenant has a cache of its own.
pub(crate) fn image_hash(tenant: &str, image: &str) -> i64 {
    let name = stockade::Image::canonical_name(image).unwrap_or_default();
    Sha256::digest(format!("{tenant} {name}")).first_chunk().map_or(0, |bytes| i64::from_be_bytes(*bytes))
}

impl RecentImages {
    pub fn add(&self, hash: i64) {
        let mut images = lock(&self.0);
        images.retain(|known| *known != hash);
        images.push_front(hash);
        images.truncate(MAX_IMAGES);
    }
}

pub(crate) fn status(service: &Service) -> NodeStatus {
    let (admission, room) = (&service.admission, service.admission.room());
    NodeStatus {
        takes_work: !service.requests.is_closed(),
        free_commands: room.commands,
        free_memory: room.memory,
        sandboxes: admission.sandboxes(),
        max_sandboxes: admission.max_sandboxes,
        utilization: admission.utilization(),
        images: lock(&service.tenants.recent_images.0).iter().copied().collect(),
    }
}

impl NewWork {
    /// Whether this node is so good for it that no other need be looked at.
    pub fn is_best_on(&self, service: &Service) -> bool {
        let own = status(service);
        self.fit(&own) == (true, true) && (!self.is_sandbox || own.sandboxes as u64 <= MAX_IMBALANCE)
    }

    /// Whether this node would take it at all, if only into its queue.
    fn is_taken_by(&self, node: &NodeStatus) -> bool {
        let has_share =
            || self.tenant.sandboxes.count() < self.tenant.effective().config.max_sandboxes as usize;
        node.takes_work && (!self.is_sandbox || node.sandboxes < node.max_sandboxes as usize && has_share())
    }

    /// Whether this node has room for it, and whether it has its image.
    fn fit(&self, node: &NodeStatus) -> (bool, bool) {
        let has_room = self.is_taken_by(node) && node.free_commands > 0 && node.free_memory >= self.memory;
        (has_room, self.image.is_none_or(|image| node.images.contains(&image)))
    }
}

impl Cluster {
    /// The nodes to try before this one, the best first.
    pub async fn better_nodes(&self, service: &Service, work: &NewWork) -> Result<Vec<Arc<Peer>>> {
        if work.is_best_on(service) {
            return Ok(Vec::new());
        }
        // A node that has missed several renewals may be dead. The sandboxes are counted afresh, or a burst of new ones
        // would all go to one node.
        let sql = "SELECT * FROM (
                       SELECT id, address, utilization, max_sandboxes, $2 IS NULL OR $2 = ANY (images) AS has_image,
                              free_commands > 0 AND free_memory >= $3 AS has_room
                       FROM nodes WHERE id <> $1 AND NOT is_draining AND lease_until > clock_timestamp() + lease / 2
                       ORDER BY $4 AND sandboxes >= max_sandboxes, has_room DESC, has_image DESC, random() LIMIT 2
                   ) n, LATERAL (
                       SELECT count(*) AS owned, count(*) FILTER (WHERE tenant = $5) AS tenants_own FROM sandboxes WHERE node = n.id
                   ) counts";
        let (node, memory, own) = (self.node(), signed(work.memory), status(service));
        let mut better = Vec::new();
        for row in self
            .pools
            .quick
            .rows(sql, params![node.id, work.image, memory, work.is_sandbox, work.tenant.name])
            .await?
        {
            let (owned, traits) =
                (count(&row, "owned")?, (column(&row, "has_room")?, column(&row, "has_image")?));
            let is_emptier = work.is_sandbox && owned + MAX_IMBALANCE < own.sandboxes as u64;
            let is_better =
                !work.is_taken_by(&own) || traits.0 && (traits, is_emptier) > (work.fit(&own), false);
            let most = count(&row, "max_sandboxes")?;
            let has_slot = owned < most
                && count(&row, "tenants_own")?
                    < share_of_sandboxes(most, service.tenants.table().tenants.len());
            if is_better && (!work.is_sandbox || has_slot) {
                let load = if work.is_sandbox { owned as f64 } else { column(&row, "utilization")? };
                better.push((traits, load, self.peers.get(column(&row, "id")?, column(&row, "address")?)));
            }
        }
        better.sort_by(|one, other| other.0.cmp(&one.0).then(one.1.total_cmp(&other.1)));
        Ok(better.into_iter().map(|(.., peer)| peer).collect())
    }
}
