//! The test of a path, which both ends run in step. It stops at the first stage that fails.

use super::Options;
use super::connect::Offers;
use super::dialogue::Dialogue;
use super::end::{End, LONGEST};
use super::report::{Checks, Finding, Mendable};
use crate::link::Role;
use anyhow::{Error, Result, anyhow};
use rdma_verbs::diagnosis::Quoted;
use rdma_verbs::{CompletionError, Device, Link, RemoteRegion, Status};

pub const REACH: &str = "reach";

/// It fits in one packet on any path.
const SMALL: usize = 32;

/// iWARP needs the side that connected to send first.
const TURNS: [Role; 2] = [Role::Client, Role::Server];

/// Gives `note` a finding for each stage. The result tells whether all passed.
pub fn run(
    dialogue: &Dialogue,
    options: &Options,
    device: rdma_verbs::Result<Device>,
    note: &mut dyn FnMut(Finding),
) -> Option<()> {
    let mut stages = Checks(note);
    stages.pass(REACH, dialogue.greet().map(|peer| ((), peer)))?;
    let offers = stages.pass("device", Offers::swap(dialogue, options, device))?;
    let route = stages.pass("GID match", dialogue.agree(offers.match_addresses(dialogue.role)))?;
    let (mut end, mtu) = stages.pass("connect", dialogue.agree(route.connect()))?;

    let small = packets(dialogue, &mut end, SMALL, blocked);
    stages.pass("small packet", small.map(|()| ((), format!("{SMALL} bytes each way"))))?;
    let full = full_packets(dialogue, &mut end, mtu, options.ib_port);
    stages.pass("full-MTU packet", full.map(|()| ((), format!("{mtu} bytes each way"))))?;
    let long = || format!("{LONGEST} bytes each way");
    let theirs = stages.pass("write", writes(dialogue, &mut end).map(|theirs| (theirs, long())))?;
    let read = dialogue.agree(end.read(dialogue.role as u64, theirs));
    stages.pass("read", read.map(|()| ((), long())))
}

/// Has each end in turn `act`, and then the other `check` what came of it.
fn take_turns(
    dialogue: &Dialogue,
    end: &mut End,
    act: impl Fn(&mut End, u64) -> Result<()>,
    check: impl Fn(&mut End, u64) -> Result<()>,
) -> Result<()> {
    for actor in TURNS {
        let is_ours = actor == dialogue.role;
        dialogue.agree(if is_ours { act(end, actor as u64) } else { Ok(()) })?;
        dialogue.agree(if is_ours { Ok(()) } else { check(end, actor as u64) })?;
    }
    Ok(())
}

/// Sends a message each way. `explain` words a failure of the device's, for both ends.
fn packets(
    dialogue: &Dialogue,
    end: &mut End,
    length: usize,
    explain: impl Fn(Error) -> Error,
) -> Result<()> {
    let number = |actor| actor + length as u64;
    take_turns(
        dialogue,
        end,
        |end, actor| end.send(number(actor), length).map_err(&explain),
        |end, actor| end.receive(number(actor), length).map_err(&explain),
    )
}

/// The path of a packet that got no answer. The library cannot know that the peer is alive and
/// connected, so its guess is replaced, unless the path itself shows the cause.
fn unanswered(error: &Error) -> Option<Link> {
    let failure = error.downcast_ref::<CompletionError>()?;
    let link = failure.link().filter(|link| link.hop_limit > 1 && link.peer_lid == 0)?;
    (failure.status() == Status::RETRY_EXCEEDED).then_some(link)
}

fn blocked(error: Error) -> Error {
    let Some(link) = unanswered(&error) else { return error };
    anyhow!(
        "no answer came, though the peer is connected: most likely a firewall or a router drops \
         UDP port 4791, in one direction or both [{link}]"
    )
}

/// Goes up through the MTUs, so that a failure shows the largest one that the path carries.
fn full_packets(dialogue: &Dialogue, end: &mut End, mtu: usize, port: u8) -> Result<()> {
    let interface = end.qp.pd().context().device().interface(port);
    let mut passed = SMALL;
    for length in [256, 512, 1024, 2048, 4096].into_iter().filter(|length| *length <= mtu) {
        let explain = |error| too_narrow(passed, length, interface.as_deref(), &error).into();
        packets(dialogue, end, length, explain)?;
        passed = length;
    }
    Ok(())
}

fn too_narrow(passed: usize, lost: usize, interface: Option<&str>, error: &Error) -> Mendable {
    // An interface's MTU that leaves room for the headers, and none for the next larger packet.
    let fitting = match passed {
        1024 => Some(1500),
        256.. => Some(passed + 128),
        _ => None,
    };
    let command = |(name, mtu)| format!("ip link set dev {} mtu {mtu}", Quoted(name));
    let facts = unanswered(error).map_or_else(|| format!("{error:#}"), |link| link.to_string());
    Mendable {
        reason: format!(
            "packets of {passed} bytes pass and those of {lost} do not: a switch or a router \
             cannot carry the path MTU; raise its MTU, or lower that of one end [{facts}]"
        ),
        remedy: interface.zip(fitting).map(command),
    }
}

/// Leaves each end's pattern in the other's memory, and gives that memory.
fn writes(dialogue: &Dialogue, end: &mut End) -> Result<RemoteRegion> {
    let (_, theirs) = dialogue.swap(end.exposed(), |ours| ours.to_bytes().into())?;
    let theirs = dialogue.agree(RemoteRegion::from_bytes(&theirs).map_err(Into::into))?;
    take_turns(
        dialogue,
        end,
        |end, actor| end.write(actor, theirs),
        |end, actor| end.await_write(actor),
    )?;
    Ok(theirs)
}
