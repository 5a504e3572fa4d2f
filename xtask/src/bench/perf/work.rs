//! What a row measures, and what it compares.

use super::programs::Program;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Test {
    SendLatency,
    Send,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Work {
    pub test: Test,
    pub size: usize,
}

impl Work {
    pub fn is_latency(self) -> bool {
        self.test == Test::SendLatency
    }

    pub fn is_tiny(self) -> bool {
        self.size <= 32
    }

    pub fn is_large(self) -> bool {
        self.size >= 64 * KIB
    }

    /// What `verbs perf` calls it.
    pub fn words(self) -> [&'static str; 2] {
        match self.test {
            Test::SendLatency => ["send", "lat"],
            Test::Send => ["send", "bw"],
            Test::Write => ["write", "bw"],
            Test::Read => ["read", "bw"],
        }
    }
}

/// One row. Of its peers, the one that does best against ours counts.
pub struct Comparison {
    pub name: String,
    pub work: Work,
    pub ours: Program,
    pub peers: Vec<Program>,
    pub target: Option<f64>,
}
