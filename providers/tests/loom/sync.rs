//! What the protocols are built from here, and the ways to weaken it.

pub use loom::sync::atomic::Ordering;
use std::cell::Cell;
use std::ops::Deref;

/// An ordering that a model runs without.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weakness {
    LightFence,
    HeavyFence,
    /// The fences of arming, tripping and claiming.
    FullFence,
    /// The release of 32-bit stores: a mark.
    NarrowRelease,
    /// The release of 64-bit stores: the credit, a cell's stamp, and an offer.
    WideRelease,
}

thread_local! {
    /// All of a model's threads see it, as they run on their test's thread.
    pub static WEAKNESS: Cell<Option<Weakness>> = const { Cell::new(None) };
}

fn fence_unless(weakness: Weakness, order: Ordering) {
    if WEAKNESS.get() != Some(weakness) {
        loom::sync::atomic::fence(order);
    }
}

pub fn fence(order: Ordering) {
    fence_unless(Weakness::FullFence, order);
}

/// `membarrier` promises that the pair acts as two full fences.
#[derive(Clone, Copy)]
pub struct Fences;

impl Fences {
    pub fn light(self) {
        fence_unless(Weakness::LightFence, Ordering::SeqCst);
    }

    pub fn heavy() {
        fence_unless(Weakness::HeavyFence, Ordering::SeqCst);
    }
}

macro_rules! atomic {
    ($name:ident, $value:ty, $weakness:ident) => {
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            pub fn store(&self, value: $value, order: Ordering) {
                let weak = WEAKNESS.get() == Some(Weakness::$weakness);
                self.0.store(value, if weak { Ordering::Relaxed } else { order });
            }
        }

        impl Deref for $name {
            type Target = loom::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }
    };
}

atomic!(AtomicU32, u32, NarrowRelease);
atomic!(AtomicU64, u64, WideRelease);
