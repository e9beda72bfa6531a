//! Rate limits on requests and on bytes, with the generic cell rate algorithm (GCRA).

use std::num::NonZero;
use std::time::{Duration, Instant};

const BURST: Duration = Duration::from_secs(1);

/// Refuses requests over the rate, and allows a burst of one second's worth.
#[derive(Default)]
pub(super) struct RequestLimiter {
    /// GCRA's theoretical arrival time: when the next request would be due if all had come evenly spaced.
    theoretical_arrival: Option<Instant>,
}

impl RequestLimiter {
    /// A refused request is not counted, so a retry succeeds within a second.
    pub fn allows(&mut self, per_second: NonZero<u32>, now: Instant) -> bool {
        let until = self.theoretical_arrival.map_or(now, |until| until.max(now)) + BURST / per_second.get();
        let fits = until - now <= BURST;
        if fits {
            self.theoretical_arrival = Some(until);
        }
        fits
    }
}

/// Delays bytes to keep to a rate, and never refuses them.
#[derive(Default)]
pub(super) struct ByteThrottle {
    theoretical_arrival: Option<Instant>,
}

impl ByteThrottle {
    /// When `bytes` may be sent, or `None` for now. Delays under 5 ms are carried over, since timers are too
    /// coarse for them.
    pub fn send_time(&mut self, bytes: usize, per_second: u64, now: Instant) -> Option<Instant> {
        let start = self.theoretical_arrival.map_or(now, |until| until.max(now));
        self.theoretical_arrival =
            Some(start + Duration::from_secs_f64(bytes as f64 / per_second.max(1) as f64));
        start.checked_sub(BURST / 200).filter(|send_time| *send_time > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_one_seconds_worth_however_long_the_rest_before_it() {
        let (mut rate, start) = (RequestLimiter::default(), Instant::now());
        let mut burst = |after| {
            let now = start + Duration::from_millis(after);
            (0..100).filter(|_| rate.allows(NonZero::new(10).unwrap(), now)).count()
        };
        assert_eq!([burst(0), burst(50), burst(300), burst(60_000)], [10, 0, 3, 10]);
    }

    #[test]
    fn bytes_wait_for_those_before_them() {
        let (mut throttle, now) = (ByteThrottle::default(), Instant::now());
        let waits = [(); 3]
            .map(|()| throttle.send_time(500, 1000, now).map(|send_time| (send_time - now).as_millis()));
        assert_eq!(waits, [None, Some(495), Some(995)]);
    }
}
