//! What the two ends tell each other over TCP. Both send the same messages, in the same order.
//!
//! Every message has a fixed length, and nothing is allocated by a number of the peer's.

use super::cores;
use super::end::{End, is_iwarp, sends_can_wait};
use super::options::{MAX_ITERS, Operation, Options};
use crate::link::{Link, Role};
use anyhow::{Context, Result, bail, ensure};
use rdma_verbs::{Endpoint, RemoteKey, RemoteRegion};

const PROGRAM: &[u8; 11] = b"verbs perf ";
const VERSION: &[u8; 5] = b"0002\n";
/// The settings' values, one a line, padded with NULs.
const SETTINGS_LEN: usize = 1024;
const MANY_CORES: u64 = u64::MAX;

/// What the handshake has found out.
pub struct Peer {
    pub our_role: Role,
    /// What requests aim at.
    pub target: RemoteRegion,
    /// What this end's checked messages are made from, and what the peer's are.
    pub seeds: [u64; 2],
    /// Both ends are held to one and the same core.
    pub shares_core: bool,
    /// The most messages in a round that both ends have receives for.
    pub longest_round: u64,
}

/// Connects all of `end`'s queue pairs.
pub fn run(end: &End, link: &Link, options: &Options) -> Result<Peer> {
    greet(end, link, options)
        .and_then(|()| connect(end, link, options))
        .with_context(|| format!("the handshake with {} failed", link.peer))
}

pub fn greet(end: &End, link: &Link, options: &Options) -> Result<()> {
    let settings = settings(end, options);
    let mut text = settings.each_ref().map(|(_, value)| format!("{value}\n")).concat().into_bytes();
    text.resize(SETTINGS_LEN, 0);
    link.send(&[PROGRAM, &VERSION[..], &text].concat())?;

    let program = link.receive()?;
    ensure!(program == *PROGRAM, "it is not `verbs perf`: it sent \"{}\"", program.escape_ascii());
    let version = link.receive()?;
    ensure!(
        version == *VERSION,
        "it speaks version {} and this program {}; run the same release at both ends",
        version.trim_ascii().escape_ascii(),
        VERSION.trim_ascii().escape_ascii()
    );
    let theirs = link.receive::<SETTINGS_LEN>()?;
    let mut theirs = theirs.split(|byte| *byte == b'\n');
    for (name, here) in settings {
        let there = theirs.next().unwrap_or_default();
        if there != here.as_bytes() {
            bail!(
                "{name} is {here} here but {} at the peer; make them equal",
                there.escape_ascii()
            );
        }
    }
    Ok(())
}

fn settings(end: &End, options: &Options) -> [(&'static str, String); 11] {
    let switch = |on| if on { "on" } else { "off" }.to_owned();
    let sizes: Vec<_> = options.sizes().iter().map(usize::to_string).collect();
    [
        ("the test", format!("{:?} {:?}", options.operation, options.measure).to_lowercase()),
        ("-s", sizes.join(",")),
        ("-n", options.iters.map_or("not given".into(), |count| count.to_string())),
        ("-D", options.duration.as_secs_f64().to_string()),
        ("-q", options.qps.to_string()),
        ("-l", options.post_list.to_string()),
        ("-b", switch(options.bidirectional)),
        ("--idle-qps", options.idle_qps.to_string()),
        ("--foreign", switch(options.foreign)),
        ("--verify", switch(options.verify)),
        ("the device (-d)", if is_iwarp(end.cq.context()) { "iWARP" } else { "not iWARP" }.into()),
    ]
}

fn connect(end: &End, link: &Link, options: &Options) -> Result<Peer> {
    let swap_word = |word: u64| swap(link, word.to_be_bytes()).map(u64::from_be_bytes);
    let seed = fastrand::u64(..);
    let seeds = [seed, swap_word(seed)?];
    let core = if let [only] = cores::allowed()?[..] { only as u64 } else { MANY_CORES };
    let shares_core = swap_word(core)? == core && core != MANY_CORES && link.is_local();
    let is_bounded = options.operation == Operation::Send && !sends_can_wait(end.cq.context());
    let room = if is_bounded { end.depths.recv.into() } else { MAX_ITERS };
    let longest_round = swap_word(room)?.min(room);
    ensure!(longest_round > 0, "the peer has room for no message");

    if let Some(manager) = &end.manager {
        manager.connect(link, end.queue_pairs().map(|qp| &**qp))?;
    } else {
        for qp in end.queue_pairs() {
            qp.connect(&Endpoint::from_bytes(&swap(link, qp.endpoint()?.to_bytes())?)?)?;
        }
    }
    // This comes last, so it also shows that the peer is connected.
    let ours = match end.memory.target(options.operation) {
        Some(region) => region.remote()?,
        None => RemoteRegion::new(0, 0, RemoteKey(0))?,
    };
    let target = RemoteRegion::from_bytes(&swap(link, ours.to_bytes())?)?;
    let (there, here) = (target.len(), ours.len());
    ensure!(there == here, "the peer offers {there} bytes of memory, but the test needs {here}");
    Ok(Peer { our_role: link.role, target, seeds, shares_core, longest_round })
}

fn swap<const N: usize>(link: &Link, ours: [u8; N]) -> Result<[u8; N]> {
    link.send(&ours)?;
    link.receive()
}
