//! The plans that the launcher builds once it no longer trusts the supervisor.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use crate::wire::{Access, Node, NodeKind, PACKAGES, Plan, PlanDigest, SandboxLimits};
use crate::{Error, ErrorCode, Result};

#[derive(Default)]
pub(super) struct PlanAllowlist {
    /// Not the plans themselves, which come to megabytes that every fork would have to map and unmap.
    plans: Vec<(PlanDigest, SandboxLimits)>,
    /// The folder that holds the sets of packages.
    packages: Option<OsString>,
    is_sealed: bool,
}

impl PlanAllowlist {
    pub fn add(&mut self, plan: Arc<Plan>) {
        if !self.is_sealed {
            self.plans.extend(plan.digest().map(|digest| (digest, plan.limits)));
        }
    }

    pub fn seal(&mut self, packages: Option<OsString>) {
        if !self.is_sealed {
            (self.packages, self.is_sealed) = (packages, true);
        }
    }

    pub fn check(&self, plan: &Plan) -> Result<()> {
        let mut general = plan.clone();
        if let Some((_, rest)) = plan.nodes.split_last().filter(|(last, _)| self.is_package_mount(last)) {
            general.nodes = rest.into();
        }
        // The untrusted supervisor can write the image cache, and so choose any image. But a layer is opened with no
        // link followed, and its mount gives the guest rights only over the files of the cache's own ids.
        if let Some(image) = &mut general.image {
            *image = image
                .for_any_image()
                .ok_or_else(|| Error::request("the image has too many layers, or an id over 65535"))?;
        }
        let is_listed = |digest| {
            self.plans.iter().any(|(allowed, most)| *allowed == digest && plan.limits.is_within(most))
        };
        if self.is_sealed && !general.digest().is_some_and(is_listed) {
            let cause = "the launcher builds only the policies that it was restricted to, or narrower ones";
            return Err(Error::new(ErrorCode::PermissionDenied, cause));
        }
        Ok(())
    }

    /// Whether `node` mounts one entry of the package cache. The untrusted supervisor can write that folder,
    /// but gains nothing by it: a mount's source is opened with no link followed, and without an idmap the
    /// guest reads only what any user may.
    fn is_package_mount(&self, node: &Node) -> bool {
        let (Some(folder), NodeKind::Bind { source, access: Access::Read, idmap: false }) =
            (&self.packages, &node.kind)
        else {
            return false;
        };
        let name = source.as_bytes().strip_prefix(folder.as_bytes()).and_then(|rest| rest.strip_prefix(b"/"));
        node.at == PACKAGES
            && name.is_some_and(|name| !matches!(name, [] | [b'.', ..]) && !name.contains(&b'/'))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Policy;

    fn strict() -> Plan {
        let policy = Policy::named("strict").unwrap().lifetime(Duration::from_secs(9));
        let mut plan = policy.idle_timeout(Duration::from_secs(9)).plan([].into()).unwrap();
        plan.limits.guest.cpus = Some(1.0);
        plan.limits.guest.cpu_time = Some(Duration::from_secs(5));
        plan
    }

    #[test]
    fn a_sealed_launcher_mounts_one_set_of_packages_and_no_other_path() {
        let bind = |at: &str, source: &str, access, idmap| Node {
            at: at.into(),
            kind: NodeKind::Bind { source: source.into(), access, idmap },
        };
        let set = |source| bind(PACKAGES, source, Access::Read, false);
        let accepts = |folder: Option<&str>, plan: &Plan| {
            let mut allowlist = PlanAllowlist::default();
            allowlist.add(strict().into());
            allowlist.seal(folder.map(Into::into));
            allowlist.seal(Some("/etc".into()));
            allowlist.check(plan).is_ok()
        };
        let with = |nodes: &[Node]| Plan { nodes: nodes.into(), ..strict() };
        let good = with(&[set("/cache/a.1")]);
        assert!(accepts(Some("/cache"), &good) && !accepts(None, &good));
        let sources = [
            "/cache",
            "/cache/",
            "/cache/.",
            "/cache/..",
            "/cache/a/../..",
            "/cache/a/b",
            "/cache2/a",
            "/cachea",
            "/etc/a",
        ];
        let others = [
            with(&[bind(PACKAGES, "/cache/a", Access::Write, false)]),
            with(&[bind(PACKAGES, "/cache/a", Access::Device, false)]),
            with(&[bind(PACKAGES, "/cache/a", Access::Read, true)]),
            with(&[bind("/usr", "/cache/a", Access::Read, false)]),
            with(&[set("/cache/a"), set("/cache/b")]),
            Plan { limits: SandboxLimits { disk: 0, ..good.limits }, ..good.clone() },
        ];
        for plan in sources.map(|source| with(&[set(source)])).iter().chain(&others) {
            assert!(!accepts(Some("/cache"), plan), "{:?} was accepted", plan.nodes);
        }
    }

    #[test]
    fn a_sealed_launcher_takes_no_wider_plan_and_learns_no_new_one() {
        let widenings: [fn(&mut Plan); 19] = [
            |plan| plan.is_stateless = true,
            |plan| plan.nodes = [Node { at: "/proc".into(), kind: NodeKind::Proc }].into(),
            |plan| plan.proxy_filter = Some(plan.worker_filter.clone()),
            |plan| plan.limits.disk += 1,
            |plan| plan.limits.disk = 0,
            |plan| plan.limits.inodes += 1,
            |plan| plan.limits.inodes = 0,
            |plan| plan.limits.memory += 1,
            |plan| plan.limits.lifetime = Duration::MAX,
            |plan| plan.limits.idle_timeout = Duration::MAX,
            |plan| plan.guest_filter = plan.worker_filter.clone(),
            |plan| plan.worker_filter = plan.guest_filter.clone(),
            |plan| plan.limits.guest.timeout = Duration::MAX,
            |plan| plan.limits.guest.cpu_time = None,
            |plan| plan.limits.guest.cpus = None,
            |plan| plan.limits.guest.cpus = Some(f64::NAN),
            |plan| plan.limits.guest.memory += 1,
            |plan| plan.limits.guest.processes += 1,
            |plan| plan.limits.worker.processes += 1,
        ];
        let mut allowlist = PlanAllowlist::default();
        allowlist.add(strict().into());
        allowlist.seal(None);
        assert_eq!(
            allowlist.check(&Plan { limits: SandboxLimits { disk: 4096, ..strict().limits }, ..strict() }),
            Ok(())
        );
        for (index, widen) in widenings.into_iter().enumerate() {
            let mut plan = strict();
            widen(&mut plan);
            allowlist.add(plan.clone().into());
            assert!(allowlist.check(&plan).is_err(), "widening {index} was accepted");
        }
    }
}
