//! Expectations about errors and completions.

use crate::{PATIENCE, QUIET, await_while};
use rdma_verbs::{
    Completion, CompletionQueue, Error, ErrorKind, Features, PostError, ProtectionDomain, QpState,
    QueuePairHandle, Rejected, Status,
};
use std::fmt::{Debug, Display};
use std::thread;
use std::time::Instant;

/// Whether the domain's device has these features.
pub fn has(pd: &ProtectionDomain, features: Features) -> bool {
    pd.context().capabilities().features.contains(features)
}

/// How the safe level hands back the work of a queue pair that was dropped. siw flushes it first.
pub fn closing_status(pd: &ProtectionDomain) -> Status {
    if has(pd, Features::ERROR_IS_FINAL) { Status::FLUSHED } else { Status::CANCELLED }
}

/// Checks that the text of `error` has each of `phrases`.
#[track_caller]
pub fn assert_mentions(error: impl Display, phrases: &[&str]) {
    let text = error.to_string();
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in {text:?}");
    }
}

/// Checks that a verb failed with `kind`, in words that have each of `phrases`.
#[track_caller]
pub fn assert_error<T: Debug>(
    result: Result<T, impl Into<Error>>,
    kind: ErrorKind,
    phrases: &[&str],
) -> Error {
    let error = result.map_err(Into::into).expect_err("it must be refused");
    assert_eq!(error.kind(), kind, "{error}");
    assert_mentions(&error, phrases);
    error
}

/// Waits for the error state, which a device may enter just after it has reported the failure.
#[track_caller]
pub fn assert_enters_error_state(qp: &QueuePairHandle) {
    // siw reports no state on Linux 6.1.
    if has(qp.pd(), Features::ERROR_IS_FINAL) && qp.query().is_ok_and(|seen| seen.state.is_none()) {
        return;
    }
    let deadline = Instant::now() + PATIENCE;
    while qp.state().expect("the query works") != QpState::ERR {
        assert!(Instant::now() < deadline, "the queue pair has not failed");
        thread::sleep(QUIET);
    }
}

/// Why a post was refused.
#[track_caller]
pub fn refusal<T: Debug, M>(result: Result<T, Rejected<M>>) -> PostError {
    result.expect_err("it must be refused").error
}

/// Sleeps until the next completion, which must come.
#[track_caller]
pub fn next_completion(cq: &mut CompletionQueue) -> Completion {
    cq.wait_one(PATIENCE).expect("a completion is due")
}

/// Sleeps until `count` completions have come, and checks that no other is queued.
#[track_caller]
pub fn take_completions(cq: &mut CompletionQueue, count: usize) -> Vec<Completion> {
    let mut completions = Vec::new();
    for _ in 0..count {
        completions.push(next_completion(cq));
    }
    let extra = cq.poll().next();
    assert!(extra.is_none(), "after {count} completions came {extra:?}");
    completions
}

/// Like [`take_completions`], for requests of one queue whose tags rise. If the device keeps no
/// order, it sorts them.
#[track_caller]
pub fn take_in_posting_order(cq: &mut CompletionQueue, count: usize) -> Vec<Completion> {
    let mut completions = take_completions(cq, count);
    if !cq.context().capabilities().features.contains(Features::ORDERED_COMPLETIONS) {
        completions.sort_by_key(Completion::tag);
    }
    completions
}

/// Checks that closed queue pairs have given back all their room. The connection manager's thread may
/// be the last to let go of one, so with managed connections it waits for that.
#[track_caller]
pub fn assert_all_room_is_back(cq: &mut CompletionQueue) {
    if !cq.context().capabilities().features.contains(Features::ENDPOINT_CONNECT) {
        let _ = await_while(|| {
            take_completions(cq, 0);
            Ok(cq.available() != cq.capacity())
        });
    }
    assert_eq!(cq.available(), cq.capacity());
}
