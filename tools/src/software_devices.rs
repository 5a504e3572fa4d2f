//! `verbs link`: makes and deletes the kernel's software devices.

use crate::output::{self, say};
use anyhow::{Result, bail};
use rdma_verbs::{Device, ErrorKind, Provider, link};
use std::time::Duration;

const EXAMPLES: &str = "Examples:
  verbs link add rxe0 eth0                   soft-RoCE on eth0
  verbs link add siw0 eth0                   soft-iWARP, by its name
  verbs link add fast type siw netdev eth0   in the words of `rdma link add`
  verbs link delete rxe0";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a device on a network interface
    #[command(after_help = EXAMPLES)]
    Add {
        /// The new device's name
        name: String,
        /// The network interface; `type TYPE netdev INTERFACE` works too
        #[arg(required = true, value_name = "INTERFACE")]
        words: Vec<String>,
        /// The driver [default: siw if the name starts with siw, else rxe]
        #[arg(short = 't', long = "type", value_name = "TYPE", value_parser = ["rxe", "siw"])]
        driver: Option<String>,
    },
    /// Delete a device that nothing has open
    #[command(alias = "del")]
    Delete {
        /// The device's name
        name: String,
        /// Delete it even if it is open, and wait until it is closed. No signal ends that wait
        #[arg(short, long)]
        force: bool,
    },
}

pub fn run(options: &Options) -> Result<()> {
    match &options.action {
        Action::Add { name, words, driver } => {
            let (provider, interface) = read_words(name, words, driver.as_deref())?;
            link::add(name, provider, interface)?;
            say!("added {name}; check it with `verbs doctor`")
        }
        Action::Delete { name, force: false } => Ok(link::delete(&Device::find(name)?)?),
        Action::Delete { name, force: true } => force_delete(&Device::find(name)?),
    }
}

fn read_words<'a>(
    name: &str,
    words: &'a [String],
    flag: Option<&str>,
) -> Result<(Provider, &'a str)> {
    let words: Vec<_> = words.iter().map(String::as_str).collect();
    let (driver, interface) = match (&words[..], flag) {
        (&([interface] | ["netdev", interface]), _) => (flag, interface),
        (
            &(["type", driver, "netdev", interface] | ["netdev", interface, "type", driver]),
            None,
        ) => (Some(driver), interface),
        _ => bail!("after the name, give either INTERFACE or `type TYPE netdev INTERFACE`"),
    };
    let provider = match driver {
        Some("siw") => Provider::Siw,
        None if name.starts_with("siw") => Provider::Siw,
        Some("rxe") | None => Provider::Rxe,
        Some(other) => bail!("the type is {other:?}, but must be rxe or siw"),
    };
    Ok((provider, interface))
}

/// The process cannot leave before the kernel is done, so it stays and tells who is waited for.
fn force_delete(device: &Device) -> Result<()> {
    let deletion = link::force_delete(device)?;
    let mut told = String::new();
    loop {
        match deletion.wait(Duration::from_secs(2)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {
                if told != error.reason() {
                    told = error.reason().into();
                    output::warn(&told);
                }
            }
            outcome => return Ok(outcome?),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ways_of_typing_it_work() {
        let read = |name, line: &str, flag| {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            read_words(name, &words, flag).ok().map(|(driver, on)| format!("{driver} {on}"))
        };
        assert_eq!(read("a", "eth0", None).unwrap(), "rxe eth0");
        assert_eq!(read("siw3", "netdev eth0", None).unwrap(), "siw eth0");
        assert_eq!(read("siw3", "type", Some("rxe")).unwrap(), "rxe type");
        assert_eq!(read("a", "type siw netdev eth0", None).unwrap(), "siw eth0");
        assert_eq!(read("a", "type siw netdev eth0", Some("rxe")), None);
        assert_eq!(read("a", "type mlx5 netdev eth0", None), None);
        assert_eq!(read("a", "eth0 eth1", None), None);
    }
}
