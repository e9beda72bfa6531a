//! The plans that the launcher builds once it no longer trusts the supervisor.

use std::sync::Arc;

use crate::wire::Plan;
use crate::{Error, ErrorCode, Result};

#[derive(Default)]
pub(super) struct Allowed {
    plans: Vec<Arc<Plan>>,
    is_sealed: bool,
}

impl Allowed {
    pub fn add(&mut self, plan: Arc<Plan>) {
        if !self.is_sealed {
            self.plans.push(plan);
        }
    }

    pub fn seal(&mut self) {
        self.is_sealed = true;
    }

    pub fn check(&self, plan: &Plan) -> Result<()> {
        if self.is_sealed && !self.plans.iter().any(|allowed| plan.is_within(allowed)) {
            return Err(Error::new(
                ErrorCode::PermissionDenied,
                "the launcher builds only the policies that it was restricted to, or narrower ones",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Policy;
    use crate::wire::{Node, NodeKind, Terms};

    fn strict() -> Plan {
        let policy = Policy::named("strict").unwrap().lifetime(Duration::from_secs(9));
        let mut plan = policy.idle_timeout(Duration::from_secs(9)).plan([].into()).unwrap();
        plan.terms.guest_bounds.cpus = Some(1.0);
        plan.terms.guest_bounds.cpu_time = Some(Duration::from_secs(5));
        plan
    }

    #[test]
    fn a_sealed_launcher_takes_no_wider_plan_and_learns_no_new_one() {
        let widenings: [fn(&mut Plan); 18] = [
            |plan| plan.nodes = [Node { at: "/proc".into(), kind: NodeKind::Proc }].into(),
            |plan| plan.has_proxy = true,
            |plan| plan.terms.disk += 1,
            |plan| plan.terms.disk = 0,
            |plan| plan.terms.inodes += 1,
            |plan| plan.terms.inodes = 0,
            |plan| plan.terms.memory += 1,
            |plan| plan.terms.lifetime = Duration::MAX,
            |plan| plan.terms.idle_timeout = Duration::MAX,
            |plan| plan.guest_filter = plan.worker_filter.clone(),
            |plan| plan.worker_filter = plan.guest_filter.clone(),
            |plan| plan.terms.guest_bounds.timeout = Duration::MAX,
            |plan| plan.terms.guest_bounds.cpu_time = None,
            |plan| plan.terms.guest_bounds.cpus = None,
            |plan| plan.terms.guest_bounds.cpus = Some(f64::NAN),
            |plan| plan.terms.guest_bounds.memory += 1,
            |plan| plan.terms.guest_bounds.processes += 1,
            |plan| plan.terms.worker_bounds.processes += 1,
        ];
        let mut allowed = Allowed::default();
        allowed.add(strict().into());
        allowed.seal();
        assert_eq!(
            allowed.check(&Plan { terms: Terms { disk: 4096, ..strict().terms }, ..strict() }),
            Ok(())
        );
        for (index, widen) in widenings.into_iter().enumerate() {
            let mut plan = strict();
            widen(&mut plan);
            allowed.add(plan.clone().into());
            assert!(allowed.check(&plan).is_err(), "widening {index} was accepted");
        }
    }
}
