//! The `roce` transport on a simulated link, with simulated time.

mod forged;
mod lossy;
mod net;
mod node;
mod pacing;
