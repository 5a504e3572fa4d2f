use std::fmt;
use std::time::Duration;

/// Both timers travel as five bits.
const LAST_CODE: u8 = 31;

/// How long a sender waits for an acknowledgement before it retransmits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AckTimeout(u8);

impl AckTimeout {
    /// Never retransmit, and never report a silent peer.
    pub const NEVER: Self = Self(0);

    /// The shortest timeout of at least `duration`, or the longest there is: about 2.4 hours.
    pub fn at_least(duration: Duration) -> Self {
        let mut timeouts = (1..LAST_CODE).map(Self);
        timeouts.find(|timeout| timeout.duration() >= Some(duration)).unwrap_or(Self(LAST_CODE))
    }

    /// The timeout of 4.096 µs × 2<sup>code</sup>, for a code up to 31. Code 0 is [`Self::NEVER`].
    pub const fn from_code(code: u8) -> Option<Self> {
        if code <= LAST_CODE { Some(Self(code)) } else { None }
    }

    /// The value that libibverbs takes.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The length of the wait, or `None` for [`Self::NEVER`].
    pub fn duration(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| Duration::from_nanos(4096 << self.0))
    }
}

impl fmt::Debug for AckTimeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.duration() {
            Some(duration) => duration.fmt(f),
            None => f.write_str("never"),
        }
    }
}

/// How long a receiver with no receive posted tells the sender to wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RnrTimer(u8);

impl RnrTimer {
    /// The shortest delay of at least `duration`, or the longest there is: 655.36 ms.
    pub fn at_least(duration: Duration) -> Self {
        (1..=LAST_CODE).map(Self).find(|timer| timer.duration() >= duration).unwrap_or(Self(0))
    }

    /// The delay with this code, up to 31. Code 0 is the longest.
    pub const fn from_code(code: u8) -> Option<Self> {
        if code <= LAST_CODE { Some(Self(code)) } else { None }
    }

    /// The value that libibverbs takes.
    pub const fn code(self) -> u8 {
        self.0
    }

    /// The length of the delay.
    pub fn duration(self) -> Duration {
        // In tens of microseconds the series runs 1, 2, 3, 4, 6, 8, 12, ..., with code 0 as the 32nd.
        let step = if self.0 == 0 { 32 } else { u64::from(self.0) };
        let tens = ((2 + step % 2) << (step / 2)) / 2;
        Duration::from_micros(10 * tens)
    }
}

impl fmt::Debug for RnrTimer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.duration().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_codes_follow_the_infiniband_table() {
        for (code, micros) in
            [(0, 655_360), (1, 10), (2, 20), (3, 30), (5, 60), (12, 640), (31, 491_520)]
        {
            assert_eq!(RnrTimer(code).duration(), Duration::from_micros(micros));
        }
    }

    #[test]
    fn durations_round_up_and_saturate() {
        assert_eq!(RnrTimer::at_least(Duration::from_micros(641)).code(), 13);
        assert_eq!(RnrTimer::at_least(Duration::MAX).code(), 0);
        assert_eq!(AckTimeout::at_least(Duration::from_millis(67)).code(), 14);
        assert_eq!(AckTimeout::at_least(Duration::ZERO).code(), 1);
        assert_eq!(AckTimeout::at_least(Duration::MAX).code(), 31);
    }
}
