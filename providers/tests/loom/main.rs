//! Model checks of the shared memory device's lock-free protocols.
//!
//! The protocols are the provider's own source, built on loom's atomics. Each model composes them
//! as the provider does. It also runs with one ordering taken away, and must then fail.

mod busy;
#[path = "../../src/shm/claims.rs"]
mod claims;
#[path = "../../src/shm/offer.rs"]
mod offer;
mod pool;
#[path = "../../src/shm/protocol.rs"]
mod protocol;
mod ring;
mod sync;
mod tandem;
mod wake;

use std::panic::catch_unwind;
use sync::{WEAKNESS, Weakness};

/// What loom says of two accesses to a cell that nothing orders.
const DATA_RACE: &str = "Causality violation";

/// Runs a model in every order that has at most `preemptions`, or in all of them.
fn check(preemptions: Option<usize>, model: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    builder.check(model);
}

/// Passes only if the weakened model fails, and with the expected words.
fn refute(weakness: Weakness, expected: &str, model: fn()) {
    WEAKNESS.set(Some(weakness));
    let outcome = catch_unwind(|| check(Some(3), model));
    WEAKNESS.set(None);
    let panic = outcome.expect_err("the weakened model passed");
    let message = panic.downcast_ref::<String>().map(String::as_str);
    let message = message.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
    assert!(message.contains(expected), "the model failed for another reason: {message}");
}

/// Memory that is not atomic. Loom fails the model if two accesses to it race.
#[derive(Default)]
struct Plain(loom::cell::Cell<u32>);

// SAFETY: loom runs all of a model's threads on one real thread, one at a time.
#[allow(unsafe_code)]
unsafe impl Sync for Plain {}

impl Plain {
    fn get(&self) -> u32 {
        self.0.get()
    }

    fn set(&self, value: u32) {
        self.0.set(value);
    }
}

/// Starts a thread of a model. The `Arc` is not loom's, whose counts would order the threads.
fn spawn<S: Send + Sync + 'static, T: Send + 'static>(
    shared: &std::sync::Arc<S>,
    work: impl FnOnce(&S) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let shared = shared.clone();
    loom::thread::spawn(move || work(&shared))
}

/// Spins until there is a value.
fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        match look() {
            Some(value) => return value,
            None => loom::thread::yield_now(),
        }
    }
}
