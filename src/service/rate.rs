//! A cap on requests a second, which lets a second's worth come at once.

use std::num::NonZero;
use std::time::{Duration, Instant};

const BURST: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Rate {
    /// When the requests so far would be over, had they come evenly.
    paid_until: Option<Instant>,
}

impl Rate {
    /// A refused request costs nothing. After one, a request fits again within a second.
    pub fn allows(&mut self, per_second: NonZero<u32>, now: Instant) -> bool {
        let until = self.paid_until.map_or(now, |until| until.max(now)) + BURST / per_second.get();
        let fits = until - now <= BURST;
        if fits {
            self.paid_until = Some(until);
        }
        fits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_one_seconds_worth_however_long_the_rest_before_it() {
        let (mut rate, start) = (Rate::default(), Instant::now());
        let mut burst = |after| {
            let now = start + Duration::from_millis(after);
            (0..100).filter(|_| rate.allows(NonZero::new(10).unwrap(), now)).count()
        };
        assert_eq!([burst(0), burst(50), burst(300), burst(60_000)], [10, 0, 3, 10]);
    }
}
