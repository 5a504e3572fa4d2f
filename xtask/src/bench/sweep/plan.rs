//! The games of the sweep, and who plays them.

use std::fmt;

/// Nothing was tuned for these.
pub const SIZES: [u64; 8] = [0, 13, 200, 3000, 70_000, 900_000, 20_000_000, 1 << 30];
const SIZE_AT_SCALE: u64 = 200;

pub const NATIVE: [&str; 2] = ["shm", "roce"];
pub const IN_GUEST: [&str; 3] = ["rxe", "siw", "system"];

/// The C program on Debian's libraries.
pub const RDMA_CORE: &str = "rdma-core";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Game {
    pub provider: &'static str,
    /// `echo` or `write`.
    pub kind: &'static str,
    pub threads: u32,
    pub queue_pairs: u32,
    pub size: u64,
}

impl Game {
    pub fn all(provider: &'static str) -> impl Iterator<Item = Self> {
        let game = move |kind, size, queue_pairs, threads| Self {
            provider,
            kind,
            size,
            queue_pairs,
            threads,
        };
        let of_kind = move |kind| {
            let crowds = [100, 10_000].map(|count| game(kind, SIZE_AT_SCALE, count, 1));
            SIZES.map(|size| game(kind, size, 1, 1)).into_iter().chain(crowds)
        };
        let echoes = of_kind("echo").filter(|game| !game.fills_the_guest());
        echoes.chain(of_kind("write")).chain([game("write", SIZE_AT_SCALE, 1, 2)])
    }

    /// It has 4 GiB, which is too little for two such buffers at each end.
    fn fills_the_guest(self) -> bool {
        !self.is_native() && self.size >= 1 << 30
    }

    pub fn is_native(self) -> bool {
        NATIVE.contains(&self.provider)
    }

    /// Whether a single run takes seconds.
    pub fn is_long(self) -> bool {
        let largest_quick = if self.is_native() { 20_000_000 } else { 900_000 };
        self.size > largest_quick || self.queue_pairs > 100
    }

    /// The first is what the others are set against.
    pub fn interfaces(self) -> Vec<&'static str> {
        // rdma-core fails to make 100, apparently as it takes the offset 0x90000 for an error.
        let lacks_peer = self.is_native() || self.provider == "siw" && self.queue_pairs > 1;
        let mut all = match self.provider {
            "system" => vec![RDMA_CORE, "raw", "safe", "async"],
            _ if lacks_peer => vec!["raw", "safe", "async", "c"],
            _ => vec![RDMA_CORE, "raw", "safe", "async", "c"],
        };
        // `verbs perf` has one thread, and one queue pair for a latency.
        let has_tool = self.threads == 1 && (self.queue_pairs == 1 || self.kind == "write");
        if has_tool && !self.fills_the_guest() {
            all.push("tools");
        }
        all
    }

    pub fn millis(self) -> u32 {
        if self.is_native() { 100 } else { 200 }
    }

    fn window(self) -> u64 {
        if self.kind == "echo" { 1 } else { ((16 << 20) / self.size.max(1)).clamp(1, 16) }
    }

    /// rxe's completion queues hold 32,767.
    fn send_depth(self) -> u64 {
        if self.queue_pairs > 100 { 2 } else { 16 }
    }

    /// As the bench's programs read it.
    pub fn argument(self) -> String {
        let Self { kind, size, queue_pairs, threads, .. } = self;
        let (window, depth, millis) = (self.window(), self.send_depth(), self.millis());
        format!("{kind},{size},{queue_pairs},{threads},{window},{depth},{millis}")
    }

    /// The nearest that `verbs perf` has.
    pub fn perf_arguments(self) -> String {
        let device = match self.provider {
            "shm" => "shm0",
            "roce" => "roce_lo",
            "siw" => "siw0",
            _ => "rxe0",
        };
        let test = match self.kind {
            "echo" => "send lat".to_owned(),
            _ => {
                let depth = self.window().div_ceil(self.queue_pairs.into());
                format!("write bw -q {} -t {depth} -r 1", self.queue_pairs)
            }
        };
        let (size, seconds) = (self.size, f64::from(self.millis()) / 1000.0);
        format!("perf {test} --loopback --json -d {device} -s {size} -D {seconds} --timeout 300")
    }
}

impl fmt::Display for Game {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { provider, kind, size, queue_pairs, threads } = self;
        write!(f, "{provider}/{kind}/{size}B/{queue_pairs}qp/{threads}thread")
    }
}
