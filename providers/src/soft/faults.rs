use super::{Events, Subject, lock};
use crate::contract::{EventKind, Status};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::{Duration, Instant};

/// Makes one test device misbehave, repeatably. Clones control the same device, from any thread.
///
/// Requests are those of send queues, counted in the order that they are posted on the device.
#[derive(Clone, Debug, Default)]
pub struct Faults(Arc<Mutex<Settings>>);

#[derive(Debug, Default)]
struct Settings {
    requests: u64,
    allocations: u64,
    failing_request: Option<(u64, Status)>,
    failing_allocation: Option<u64>,
    delay: Duration,
    stalled: bool,
    port_down: bool,
    /// Those of the device's open contexts.
    events: Vec<Weak<Events>>,
}

/// What is to happen to one request. It is fixed when the request is posted.
#[derive(Clone, Copy, Default)]
pub(crate) struct Plan {
    pub(crate) failure: Option<Status>,
    delay: Option<(Instant, Duration)>,
}

impl Faults {
    /// Fails the `nth` request from now with `status`, and its queue pair with it. 1 is the next
    /// one, and 0 fails none. The request moves no bytes.
    ///
    /// [`Status::SUCCESS`] loses the request silently, as no real device should.
    pub fn fail_request(&self, nth: u64, status: Status) {
        let mut settings = self.settings();
        settings.failing_request = Some((settings.requests.saturating_add(nth), status));
    }

    /// Fails the `nth` allocation from now: of a context, of memory, or of any object in a
    /// context. 1 is the next one, and 0 fails none.
    pub fn fail_allocation(&self, nth: u64) {
        let mut settings = self.settings();
        settings.failing_allocation = Some(settings.allocations.saturating_add(nth));
    }

    /// Holds this device's requests, without timing them out, until [`release`](Self::release).
    pub fn stall(&self) {
        self.settings().stalled = true;
    }

    /// Lets held requests go on. They do at the next poll, or within some 20 ms.
    pub fn release(&self) {
        self.settings().stalled = false;
    }

    /// Keeps each later request from moving any byte until `delay` after its post.
    pub fn delay_placement(&self, delay: Duration) {
        self.settings().delay = delay;
    }

    /// Takes the port down, so that requests from it and to it meet silence, or brings it back.
    /// A change is an event in each open context.
    pub fn set_port_down(&self, down: bool) {
        let mut settings = self.settings();
        if std::mem::replace(&mut settings.port_down, down) != down {
            let kind = if down { EventKind::PORT_ERR } else { EventKind::PORT_ACTIVE };
            let open = settings.events.iter().filter_map(Weak::upgrade);
            open.for_each(|events| events.raise(kind, Subject::Port(1)));
        }
    }

    /// How many requests have been posted so far.
    pub fn requests(&self) -> u64 {
        self.settings().requests
    }

    /// How many allocations have been tried so far.
    pub fn allocations(&self) -> u64 {
        self.settings().allocations
    }

    pub(crate) fn report_to(&self, events: &Arc<Events>) {
        let mut settings = self.settings();
        settings.events.retain(|events| events.strong_count() > 0);
        settings.events.push(Arc::downgrade(events));
    }

    pub(crate) fn is_port_down(&self) -> bool {
        self.settings().port_down
    }

    pub(super) fn fails_allocation(&self) -> bool {
        let mut settings = self.settings();
        settings.allocations += 1;
        settings.failing_allocation == Some(settings.allocations)
    }

    pub(crate) fn plan_request(&self) -> Plan {
        let mut settings = self.settings();
        settings.requests += 1;
        let failure = settings.failing_request.filter(|(at, _)| *at == settings.requests);
        Plan {
            failure: failure.map(|(_, status)| status),
            delay: Some((Instant::now(), settings.delay)),
        }
    }

    pub(crate) fn holds(&self, plan: &Plan) -> bool {
        self.settings().stalled
            || plan.delay.is_some_and(|(posted, delay)| posted.elapsed() < delay)
    }

    fn settings(&self) -> MutexGuard<'_, Settings> {
        lock(&self.0)
    }
}
