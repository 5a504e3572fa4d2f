//! Expectations about errors and completions.

use crate::{PATIENCE, QUIET};
use rdma_verbs::{
    Completion, CompletionQueue, Error, ErrorKind, PostError, QpState, QueuePairHandle, Rejected,
};
use std::fmt::{Debug, Display};
use std::thread;
use std::time::Instant;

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
