use super::Options;
use super::end::{End, encode};
use anyhow::{Context, Result, ensure};
use rdma_verbs::cm::{self, ResolveOptions};
use rdma_verbs::{Access, Region};
use std::net::{SocketAddr, ToSocketAddrs};

pub fn run(options: &Options) -> Result<()> {
    let mut resolving = ResolveOptions::default();
    resolving.device = options.device.clone();
    resolving.source = options.source.as_deref().map(source_address).transpose()?;
    let route = cm::resolve_with(options.server_address(), &resolving)?;
    let (device, server) = (route.device().name(), route.peer_addr());
    options.trace(format_args!("{device} reaches {server} from {}", route.local_addr().ip()))?;

    let mut end = End::new(route.context())?;
    let text = end.qp.pd().region(options.size, Access::REMOTE_READ)?;
    let echo = end.qp.pd().region(options.size, Access::REMOTE_WRITE)?;
    let connection = route.connect(&end.qp, b"")?;
    options.trace(format_args!("connected"))?;
    for round in (0..).take_while(|round| options.count == 0 || *round < options.count) {
        play(options, &mut end, round, [&text, &echo]).map_err(|error| {
            match connection.why_closed() {
                Some(cause) => {
                    anyhow::Error::new(cause).context(format!("round {round} was cut short"))
                }
                None => error,
            }
        })?;
    }
    Ok(())
}

fn source_address(host: &str) -> Result<SocketAddr> {
    let unknown = || format!("cannot find the source address {host:?}");
    (host, 0).to_socket_addrs().with_context(unknown)?.next().with_context(unknown)
}

fn play(options: &Options, end: &mut End, round: u64, [text, echo]: [&Region; 2]) -> Result<()> {
    let sent = compose(round, options.size);
    text.write(0, &sent)?;
    for (region, step) in [(text, "read the text"), (echo, "written it back")] {
        end.send(&encode(region.remote()?)?)?;
        end.receive()?;
        options.trace(format_args!("round {round}: the server has {step}"))?;
    }
    let echoed = echo.to_vec();
    ensure!(!options.validate || echoed == sent, "round {round}: the text came back changed");
    options.show("ping data", &echoed)
}

/// The text that `rping` has in this round: a label, a run of letters that shifts, and a zero.
fn compose(round: u64, size: usize) -> Vec<u8> {
    let letters = b'A'..=b'z';
    let shift = (round % letters.len() as u64) as usize;
    let label = format!("rdma-ping-{round}: ").into_bytes();
    label.into_iter().chain(letters.cycle().skip(shift)).take(size - 1).chain([0]).collect()
}
