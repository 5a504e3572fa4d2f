//! The command line. Its flags mean what perftest's do.

use super::plot::svg_path;
use crate::link::Role;
use crate::numbers::{number, size};
use crate::rendezvous::Rendezvous;
use anyhow::{Result, ensure};
use clap::builder::{PathBufValueParser, TypedValueParser};
use std::path::PathBuf;
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  verbs perf send lat --loopback              both ends on this machine
  verbs perf write bw -s 8,4K,1M -l 32        a server
  verbs perf write bw -s 8,4K,1M -l 32 node1  its client
  verbs perf read lat --loopback -a -D 0.2 --plot read.svg

Only -d, -i, -t, -r, -I, --json, --plot and --timeout may differ between the two ends.";

/// The handshake has room for this many.
const MAX_SIZES: usize = 64;
/// With the most queue pairs, in both directions, the messages still add up in 64 bits.
pub const MAX_ITERS: u64 = u64::MAX >> 18;
pub const WORD: usize = size_of::<u64>();

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Operation {
    Send,
    Write,
    Read,
    /// Fetch-and-add
    Atomic,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Measure {
    /// Latency: one way for send and write, there and back for read and atomic
    Lat,
    /// Bandwidth and message rate
    Bw,
}

/// When the measurement of a size ends.
#[derive(Clone, Copy)]
pub enum Limit {
    Count(u64),
    Time(Duration),
}

#[derive(Clone)]
struct Sizes(Vec<usize>);

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    pub operation: Operation,
    pub measure: Measure,
    #[command(flatten)]
    pub rendezvous: Rendezvous,
    /// The device [default: $RDMA_VERBS_DEVICE, or a kernel device, or shm0]
    #[arg(short = 'd', long = "ib-dev", value_name = "NAME")]
    pub device: Option<String>,
    /// The device's port
    #[arg(short, long, value_name = "PORT", default_value_t = 1, value_parser = number(1..=u8::MAX))]
    pub ib_port: u8,
    /// The size of a message, or a list such as 8,4K,1MiB [default: 8 for lat, 64K for bw]
    #[arg(short, long, value_parser = sizes)]
    size: Option<Sizes>,
    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "size")]
    all: bool,
    /// The messages of each size, for each queue pair
    #[arg(short = 'n', long, value_name = "COUNT", value_parser = number(1..=MAX_ITERS))]
    pub iters: Option<u64>,
    /// How long to measure each size, without -n
    #[arg(short = 'D', long, value_name = "SECONDS", default_value = "1", value_parser = seconds, conflicts_with = "iters")]
    pub duration: Duration,
    /// The number of queue pairs (bw only)
    #[arg(short, long = "qp", value_name = "COUNT", default_value_t = 1, value_parser = number(1..=1u32 << 16))]
    pub qps: u32,
    /// The depth of each send queue [default: 128, or -l if that is more]
    #[arg(short, long, value_name = "COUNT", value_parser = number(1..=u32::MAX))]
    pub tx_depth: Option<u32>,
    /// The receives that stay posted on each queue pair [default: 512; 8192 on iWARP]
    #[arg(short, long, value_name = "COUNT", value_parser = number(1..=u32::MAX))]
    pub rx_depth: Option<u32>,
    /// Post this many requests with one doorbell (bw only)
    #[arg(short = 'l', long = "post_list", alias = "post-list", value_name = "COUNT", default_value_t = 1, value_parser = number(1..=u32::MAX))]
    pub post_list: u32,
    /// Stream in both directions, and report the sum (bw only)
    #[arg(short, long)]
    pub bidirectional: bool,
    /// The longest send or write that goes inline [default: 256]
    #[arg(short = 'I', long = "inline_size", alias = "inline-size", value_name = "SIZE", value_parser = size)]
    pub inline_size: Option<u64>,
    /// Further queue pairs on the same completion queue, each used once and then left idle
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = number(0..=u32::MAX))]
    pub idle_qps: u32,
    /// Register a mapping of this program's own, instead of the library's memory
    #[arg(long)]
    pub foreign: bool,
    /// Check every payload, and every value of an atomic
    #[arg(long)]
    pub verify: bool,
    /// Print a JSON list with one object for each size
    #[arg(long)]
    pub json: bool,
    /// Also draw the results against the size, as SVG; best with -a
    #[arg(long, value_name = "FILE.svg", value_parser = PathBufValueParser::new().try_map(svg_path))]
    pub plot: Option<PathBuf>,
}

impl Options {
    /// Refuses flags that do not go with the test.
    pub fn check(&self) -> Result<()> {
        for (flag, used) in
            [("-q", self.qps > 1), ("-l", self.post_list > 1), ("-b", self.bidirectional)]
        {
            ensure!(!used || self.measure == Measure::Bw, "{flag} is for bw only");
        }
        let sizes = self.sizes();
        ensure!(
            self.operation != Operation::Atomic || sizes == [WORD],
            "an atomic is always {WORD} bytes; leave out -s and -a"
        );
        ensure!(
            !self.has_marks() || !sizes.contains(&0),
            "write lat watches a message's last byte, so -s must be at least 1"
        );
        Ok(())
    }

    pub fn sizes(&self) -> Vec<usize> {
        match &self.size {
            Some(Sizes(sizes)) => sizes.clone(),
            None if self.all => (1..=23).map(|power| 1 << power).collect(),
            None if self.measure == Measure::Lat || self.operation == Operation::Atomic => {
                vec![WORD]
            }
            None => vec![64 << 10],
        }
    }

    pub fn largest_size(&self) -> usize {
        self.sizes().into_iter().max().unwrap_or(0)
    }

    pub fn limit(&self) -> Limit {
        self.iters.map_or(Limit::Time(self.duration), Limit::Count)
    }

    /// Whether requests carry data to the peer, and do not fetch it.
    pub fn pushes(&self) -> bool {
        matches!(self.operation, Operation::Send | Operation::Write)
    }

    /// Whether the server answers each message with one of its own.
    pub fn is_ping_pong(&self) -> bool {
        self.measure == Measure::Lat && self.pushes()
    }

    /// Whether a message's last byte announces it.
    pub fn has_marks(&self) -> bool {
        (self.operation, self.measure) == (Operation::Write, Measure::Lat)
    }

    /// Whether this end posts requests.
    pub fn posts(&self, role: Role) -> bool {
        role == Role::Client || self.bidirectional || self.is_ping_pong()
    }

    /// Whether the peer of this end does.
    pub fn is_target(&self, role: Role) -> bool {
        role == Role::Server || self.posts(Role::Server)
    }

    pub fn receives(&self, role: Role) -> bool {
        self.operation == Operation::Send && self.is_target(role)
    }
}

fn sizes(text: &str) -> Result<Sizes, String> {
    let one = |text| usize::try_from(size(text)?).map_err(|error| error.to_string());
    let sizes = text.split(',').map(one).collect::<Result<Vec<_>, _>>()?;
    if sizes.len() > MAX_SIZES {
        return Err(format!("the list may hold at most {MAX_SIZES} sizes"));
    }
    Ok(Sizes(sizes))
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.trim().parse().ok().and_then(|s| Duration::try_from_secs_f64(s).ok());
    duration.filter(|time| !time.is_zero()).ok_or("expected seconds above 0, such as 10 or 0.5")
}
