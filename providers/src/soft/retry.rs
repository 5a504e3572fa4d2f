//! How long a request may wait. It reads no clock: the caller passes the time in.

use crate::contract::{QpAttributes, RnrTimer, Status};
use std::time::{Duration, Instant};

/// Seven RNR retries mean for ever.
const ENDLESS: u8 = 7;

/// Why a request cannot go on now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Obstacle {
    /// Nobody answers.
    Silence,
    /// The peer has no receive posted, and asks for this delay.
    NotReady(RnrTimer),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Wait,
    Fail(Status),
}

/// The wait of the request at the head of a send queue.
#[derive(Default)]
pub(crate) struct Patience(Option<(Obstacle, Instant)>);

impl Patience {
    /// The request got further, or ended.
    pub(crate) fn reset(&mut self) {
        self.0 = None;
    }

    /// When the present obstacle was first met.
    pub(crate) fn since(&self) -> Option<Instant> {
        self.0.map(|(_, since)| since)
    }

    pub(crate) fn judge(
        &mut self,
        obstacle: Obstacle,
        attributes: &QpAttributes,
        now: Instant,
    ) -> Verdict {
        let since = match self.0 {
            Some((known, since)) if known == obstacle => since,
            _ => self.0.insert((obstacle, now)).1,
        };
        let (budget, status) = match obstacle {
            Obstacle::Silence => (silence_budget(attributes), Status::RETRY_EXCEEDED),
            Obstacle::NotReady(timer) => {
                let retries = attributes.rnr_retries.filter(|retries| *retries != ENDLESS);
                (
                    retries.map(|retries| timer.duration() * retries.into()),
                    Status::RNR_RETRY_EXCEEDED,
                )
            }
        };
        match budget {
            Some(budget) if now.duration_since(since) >= budget => Verdict::Fail(status),
            _ => Verdict::Wait,
        }
    }
}

fn silence_budget(attributes: &QpAttributes) -> Option<Duration> {
    Some(attributes.ack_timeout?.duration()? * (u32::from(attributes.retries?) + 1))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::contract::AckTimeout;

    fn verdicts(obstacle: Obstacle, attributes: &QpAttributes, millis: [u64; 3]) -> [Verdict; 3] {
        let (start, mut patience) = (Instant::now(), Patience::default());
        millis.map(|millis| {
            patience.judge(obstacle, attributes, start + Duration::from_millis(millis))
        })
    }

    #[test]
    fn silence_lasts_one_timeout_for_each_try() {
        let attributes = QpAttributes {
            ack_timeout: AckTimeout::from_code(14),
            retries: Some(2),
            ..Default::default()
        };
        let failed = Verdict::Fail(Status::RETRY_EXCEEDED);
        assert_eq!(
            verdicts(Obstacle::Silence, &attributes, [0, 201, 202]),
            [Verdict::Wait, Verdict::Wait, failed]
        );
    }

    #[test]
    fn seven_rnr_retries_never_run_out_and_zero_do_at_once() {
        let obstacle = Obstacle::NotReady(RnrTimer::at_least(Duration::ZERO));
        let with = |retries| QpAttributes { rnr_retries: Some(retries), ..Default::default() };
        assert_eq!(verdicts(obstacle, &with(7), [0, 1, 1 << 30]), [Verdict::Wait; 3]);
        assert_eq!(
            verdicts(obstacle, &with(0), [0, 0, 0])[0],
            Verdict::Fail(Status::RNR_RETRY_EXCEEDED)
        );
    }
}
