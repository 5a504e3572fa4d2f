//! Fixtures for the verbs that some devices lack.
#![allow(unsafe_code)]

use rdma_verbs::raw::{self, QpOptions, SendOperation, SendRequest, WorkCompletion};
use rdma_verbs::{
    Context, Error, ErrorKind, Event, EventKind, Features, PostError, ProtectionDomain, Region,
    RemoteRegion, Status, Subject,
};
use rdma_verbs_tests::*;
use std::thread;
use std::time::{Duration, Instant};

/// Immediate data that reads differently in the other byte order.
pub const IMM: u32 = 0x89ab_cdef;

/// What `attempt` made, on a device with `feature`. Any other must have refused it by name.
#[track_caller]
pub fn if_supported<T>(
    context: &Context,
    feature: Features,
    attempt: Result<T, impl Into<Error>>,
) -> Result<Option<T>> {
    if context.capabilities().features.contains(feature) {
        return Ok(Some(attempt.map_err(Into::into)?));
    }
    assert_error(attempt.map(drop), ErrorKind::Unsupported, &[&feature.to_string()]);
    Ok(None)
}

/// Like [`if_supported`], and ends the case after a refusal.
macro_rules! supported {
    ($context:expr, $feature:ident, $attempt:expr) => {{
        let (context, attempt) = ($context.clone(), $attempt);
        match crate::optional::if_supported(&context, rdma_verbs::Features::$feature, attempt)? {
            Some(made) => made,
            None => return Ok(()),
        }
    }};
}
pub(crate) use supported;

/// A raw end whose queue pair is made with `options`, and has left RESET.
pub fn raw_end(pd: &ProtectionDomain, options: &QpOptions) -> rdma_verbs::Result<Raw> {
    let mut end = Raw::in_reset(pd, &Setup::default())?;
    end.qp = raw::QueuePair::create(pd, &end.cq, &end.cq, options)?;
    end.qp.init(&Setup::default().options)?;
    Ok(end)
}

/// Posts any signalled request that invalidates nothing but a bound window, and whose address
/// handle the case keeps until it has completed.
pub fn post_raw(
    end: &mut Raw,
    id: u64,
    operation: SendOperation,
    pieces: &[Region],
) -> Result<(), PostError> {
    let pieces = end.lend(pieces);
    // SAFETY: the pieces were lent, and the cases keep to the rest.
    unsafe { end.qp.post_send(SendRequest::new(id, operation, &pieces)) }
}

/// Writes a few bytes, and tells how that ended.
#[track_caller]
pub fn write(end: &mut impl End, to: RemoteRegion, bytes: &[u8]) -> Result<(), Status> {
    end.post_inline(0, Op::Write(to), bytes).expect("the post works");
    end.outcome(0).map(drop)
}

/// Tries until `probe` gives something, which it must.
#[track_caller]
pub fn eventually<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// The next raw completion with all its fields. It must be that of `id`.
#[track_caller]
pub fn raw_completion(cq: &mut raw::CompletionQueue, id: u64) -> WorkCompletion {
    let completion = eventually("a completion", || cq.poll().next());
    assert_eq!(completion.id(), id, "another request completed: {completion:?}");
    completion
}

/// Waits for an event of this kind, past any others, and gives what it is about.
#[track_caller]
pub fn await_event(context: &Context, kind: EventKind) -> Subject {
    loop {
        match context.wait_event(PATIENCE).expect("the wait works") {
            Some(event) if event.kind == kind => return event.subject,
            Some(_) => {}
            None => panic!("no event said that {kind}"),
        }
    }
}

/// Checks that no event of this kind comes for a while.
#[track_caller]
pub fn assert_no_event(context: &Context, kind: EventKind) {
    while let Some(Event { kind: seen, .. }) = context.wait_event(QUIET).expect("the wait works") {
        assert_ne!(seen, kind);
    }
}
