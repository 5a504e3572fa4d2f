//! What is counted, so that a run shows what it reached.

use rdma_verbs::Features;

/// Which devices must reach a count.
enum Due {
    With(Features),
    /// It is an outcome, or depends on more than features.
    Never,
}

macro_rules! counts {
    ($($group:literal { $($name:ident $words:literal $($feature:ident)&* $($never:literal)?,)* })*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Count { $($($name,)*)* }

        const ROWS: &[(&str, &str, Due)] = &[$($(($group, $words, counts!(@due $($feature)* $($never)?)),)*)*];
    };
    (@due $never:literal) => { Due::Never };
    (@due $($feature:ident)*) => { Due::With(Features::empty()$(.union(Features::$feature))*) };
}

counts! {
    "requests that succeeded" {
        Operation "all of them",
        Send "send",
        SendImm "send with immediate" IMMEDIATE_DATA,
        SendInvalidate "send with invalidate" MEMORY_WINDOWS,
        Multicast "multicast" MULTICAST,
        Write "write",
        WriteImm "write with immediate" IMMEDIATE_DATA,
        WriteAndNotify "segments with a notice",
        Read "read",
        FetchAdd "fetch and add" ATOMICS,
        CompareSwap "compare and swap" ATOMICS,
        AtomicWrite "atomic write" ATOMIC_WRITE,
        Flush "flush" FLUSH,
        Bind "bind" MEMORY_WINDOWS,
        Invalidate "local invalidate" MEMORY_WINDOWS,
    }
    "among those" {
        Inline "inline",
        Buffer "in a buffer",
        List "as a scatter list",
        Segments "as segments",
        Unsignalled "unsignalled" ORDERED_COMPLETIONS,
        Fenced "fenced",
        ThroughWindow "through a window" MEMORY_WINDOWS,
        Uc "on UC" UNRELIABLE_CONNECTED,
        Ud "on UD" DATAGRAMS,
    }
    "receives" {
        Receive "that succeeded",
        SharedReceive "of those, shared" SHARED_RECV_QUEUES,
        MulticastReceive "of those, from a group" MULTICAST,
    }
    "control" {
        Session "session",
        ConnectByEndpoint "connect by endpoint" ENDPOINT_CONNECT,
        ConnectByManager "connect or accept by address",
        Reject "reject",
        Disconnect "disconnect",
        Reset "reset and connect again" RESET,
        Batch "batch",
        Sleep "arm and sleep",
        Register "register anew and deregister",
        Reregister "re-register" REREGISTER,
        ResizeCq "resize a completion queue" CQ_RESIZE,
        ResizeSrq "resize a shared queue" SRQ_RESIZE,
        SrqLimit "set a shared queue's limit" SHARED_RECV_QUEUES,
        Drain "drain and resume" DRAIN,
        Rejoin "detach and attach" MULTICAST,
        Query "query",
        Churn "create and close one of everything",
        Abort "abort",
        Close "close without an abort",
    }
    "disturbances" {
        Leave "an end left in mid-traffic",
        Fork "fork",
        Kill "process killed",
        Stop "process stopped",
        LinkDown "link down" "",
        AddressChange "address changed" "",
    }
    "outcomes" {
        Broken "sessions that a disturbance or the peer ended" "",
        GaveUp "sessions that gave up on a slow peer" "",
        RetryExceeded "retries exceeded" "",
        Flushed "flushed or cancelled" "",
        FlushedTwice "reads that siw flushed twice" "",
        Dropped "UC and UD messages dropped, undisturbed" "",
    }
}

pub const COUNTS: usize = ROWS.len();

/// One thread's counts, until it adds them to the board's.
pub struct Tally(pub [u64; COUNTS]);

impl Tally {
    pub fn new() -> Self {
        Self([0; COUNTS])
    }

    #[inline(always)]
    pub fn add(&mut self, count: Count, amount: impl Into<u64>) {
        self.0[count as usize] += amount.into();
    }

    #[inline(always)]
    pub fn note(&mut self, count: Count) {
        self.add(count, 1u64);
    }
}

/// The counts at the safe level, at the raw level, and of the supervisor.
pub struct Totals(pub [Tally; 3]);

impl Totals {
    fn sum(&self, row: usize) -> u64 {
        self.0.iter().map(|column| column.0[row]).sum()
    }

    pub fn of(&self, count: Count) -> u64 {
        self.sum(count as usize)
    }

    /// How often the supervisor has caused it.
    pub fn inflicted(&self, count: Count) -> u64 {
        self.0[2].0[count as usize]
    }

    /// What a device with these features can do, and has not done.
    pub fn missing(&self, features: Features) -> Vec<&'static str> {
        let is_due = |due: &Due| matches!(due, Due::With(needs) if features.contains(*needs));
        let rows = ROWS.iter().enumerate();
        rows.filter(|(row, (.., due))| is_due(due) && self.sum(*row) == 0)
            .map(|(_, (_, words, _))| *words)
            .collect()
    }
}

impl std::fmt::Display for Totals {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        for (row, (group, words, _)) in ROWS.iter().enumerate() {
            if row == 0 || ROWS[row - 1].0 != *group {
                writeln!(f, "{group:<48}{:>12}{:>12}{:>12}", "all", "safe", "raw")?;
            }
            let [safe, raw, _] = self.0.each_ref().map(|column| column.0[row]);
            writeln!(f, "  {words:<46}{:>12}{safe:>12}{raw:>12}", self.sum(row))?;
        }
        Ok(())
    }
}
