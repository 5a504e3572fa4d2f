//! `verbs ping`: `rping`'s exchange, over the connection manager.
//!
//! In each round the client offers a text, which the server reads. Then it offers room, and the
//! server writes the text back. The server answers each offer with a message when it is done.

mod client;
pub mod end;
mod server;

use crate::numbers::{number, size};
use anyhow::Result;

const EXAMPLES: &str = "Examples:
  verbs ping -s                        a server for one client, on every device
  verbs ping -c -a node1 -C 10 -v -V   its client, which may also be rping
  verbs ping -c -a localhost -C 10     the same on this machine, through shm0";

/// What `rping` allows. The least holds the start of any round's text.
const SIZES: std::ops::RangeInclusive<usize> = 26..=65535;

#[derive(Clone, clap::Args)]
#[command(after_help = EXAMPLES)]
#[command(group = clap::ArgGroup::new("role").args(["client", "server"]).required(true))]
pub struct Options {
    /// Be the client
    #[arg(short, long, requires = "address")]
    client: bool,
    /// Be the server
    #[arg(short, long)]
    server: bool,
    /// The server's name or address [a server's default: 0.0.0.0; `::` takes IPv6 too]
    #[arg(short, long, value_name = "HOST", value_parser = host)]
    address: Option<String>,
    /// The server's port
    #[arg(short, long, default_value_t = 7174, value_parser = number(0..=u16::MAX))]
    port: u16,
    /// The client's own address
    #[arg(short = 'I', long, value_name = "HOST", value_parser = host, conflicts_with = "server")]
    source: Option<String>,
    /// The only device to use [default: the one that the address leads to]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// The size of the client's text, from 26 to 65535 bytes
    #[arg(short = 'S', long, default_value_t = 64, value_parser = text_size)]
    size: usize,
    /// How many rounds the client plays; 0 is for ever
    #[arg(short = 'C', long, default_value_t = 0, value_parser = number(0..=u64::MAX))]
    count: u64,
    /// Print each round's text
    #[arg(short, long)]
    verbose: bool,
    /// Have the client check each text that comes back
    #[arg(short = 'V', long)]
    validate: bool,
    /// Print each step
    #[arg(short, long)]
    debug: bool,
    /// Serve any number of clients, and never end
    #[arg(short = 'P', long, conflicts_with = "client")]
    persistent: bool,
    /// Has no effect: as in `rping -q`, the queue pair is always the program's own
    #[arg(short = 'q')]
    own_queue_pair: bool,
}

impl Options {
    fn server_address(&self) -> (&str, u16) {
        (self.address.as_deref().unwrap_or("0.0.0.0"), self.port)
    }

    fn trace(&self, step: std::fmt::Arguments<'_>) -> Result<()> {
        if self.debug { crate::output::line(step) } else { Ok(()) }
    }

    /// The text may be a peer's, so it is escaped. It ends at its first zero.
    fn show(&self, label: &str, text: &[u8]) -> Result<()> {
        let text = String::from_utf8_lossy(text.split(|byte| *byte == 0).next().unwrap_or(text));
        if self.verbose {
            crate::output::line(format_args!("{label}: {}", crate::output::printable(&text)))?;
        }
        Ok(())
    }
}

fn host(text: &str) -> Result<String, String> {
    Ok(text.trim().trim_start_matches('[').trim_end_matches(']').into())
}

fn text_size(text: &str) -> Result<usize, String> {
    let size = usize::try_from(size(text)?).ok().filter(|size| SIZES.contains(size));
    size.ok_or_else(|| format!("it must be from {} to {}", SIZES.start(), SIZES.end()))
}

pub fn run(options: &Options) -> Result<()> {
    if options.server { server::run(options) } else { client::run(options) }
}
