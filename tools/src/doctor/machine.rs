//! The examination of this machine.

use super::dialogue::Dialogue;
use super::report::{Checks, Finding, Report};
use super::{Options, connect, stages};
use anyhow::Result;
use rdma_verbs::{
    Access, Context, Device, Features, LinkLayer, PortAttributes, Provider, diagnosis,
};
use std::thread;

/// More than the 8 MiB that most systems let a user pin, and less than real programs need.
const LARGE_REGISTRATION: usize = 16 << 20;

/// Gives the verdict, which is on the device that programs would use.
pub fn examine(options: &Options, report: &mut Report) -> Result<String, String> {
    let chosen = options.chosen_device().map_err(|error| {
        report.add("machine", Finding::fault("device", error));
        "there is no device to use"
    })?;
    let devices = match options.device {
        Some(_) => vec![chosen.clone()],
        None => Device::list().map_err(|error| error.to_string())?,
    };
    if chosen.provider() != Some(Provider::Roce)
        && let Err(error) = diagnosis::check_kernel_devices()
    {
        report.add("machine", Finding::warning("devices", error));
    }
    for device in &devices {
        examine_device(device, options, &mut |finding| report.add(device.name(), finding));
    }

    let works = |device: &&Device| report.first_fault(device.name()).is_none();
    let is_local = |device: &Device| device.provider() == Some(Provider::Shm);
    let name = chosen.name();
    if works(&&chosen) {
        let reach = if is_local(&chosen) { ", between this machine's processes only" } else { "" };
        return Ok(format!("{name} is usable{reach}"));
    }
    let other = devices.iter().find(works).map(|other| {
        let other = diagnosis::Quoted(other.name());
        format!("; with RDMA_VERBS_DEVICE={other}, programs use {other} instead")
    });
    Err(format!("{name} is not usable{}", other.unwrap_or_default()))
}

/// Stops at the first fault, as the later checks would only repeat it.
fn examine_device(device: &Device, options: &Options, note: &mut dyn FnMut(Finding)) -> Option<()> {
    let mut checks = Checks(note);
    let context = checks.pass("open", open(device))?;
    checks.pass("port", port(&context, options))?;
    let by_endpoints = context.capabilities().features.contains(Features::ENDPOINT_CONNECT);
    if by_endpoints {
        checks.pass("GID", gid(&context, options))?;
    }
    checks.note(transfer(device, options))?;
    if device.provider() != Some(Provider::Shm) {
        checks.advise("locked memory", locked_memory(&context));
    }
    let is_ethernet = |port: PortAttributes| port.link_layer == LinkLayer::ETHERNET;
    // Any other device has just connected in this way.
    if by_endpoints && context.query_port(options.ib_port).is_ok_and(is_ethernet) {
        checks.advise("connection manager", connection_manager(&context, options));
    }
    Some(())
}

fn open(device: &Device) -> Result<(Context, String)> {
    let provider = device.provider().map(|provider| provider.to_string()).unwrap_or_default();
    Ok((device.open()?, format!("provider {provider}")))
}

fn port(context: &Context, options: &Options) -> Result<((), String)> {
    let number = options.ib_port;
    diagnosis::check_port(context, number)?;
    let port = context.query_port(number)?;
    let on = context.device().interface(number).map(|name| format!(" on {name}"));
    let (on, active, most) = (on.unwrap_or_default(), port.active_mtu, port.max_mtu);
    let room = if active < most { format!(" of a possible {most}") } else { String::new() };
    Ok(((), format!("{number} is active{on}, with an MTU of {active}{room}")))
}

fn gid(context: &Context, options: &Options) -> Result<((), String)> {
    let entry = match options.gid_index {
        Some(index) => context.query_gid(options.ib_port, index)?,
        None => context.select_gid(options.ib_port, None)?,
    };
    Ok(((), format!("{} ({:?}) at index {}", entry.gid, entry.gid_type, entry.index)))
}

/// Runs the test of a path with both ends in this process.
fn transfer(device: &Device, options: &Options) -> Finding {
    let fault_of = |dialogue: Dialogue| {
        let mut last = None;
        let note = &mut |finding| last = Some(finding);
        stages::run(&dialogue, options, Ok(device.clone()), note).map_or(last, |()| None)
    };
    let [client, server] = Dialogue::pair();
    let faults = thread::scope(|scope| {
        let server = scope.spawn(|| fault_of(server));
        [fault_of(client), server.join().expect("a stage does not panic")]
    });
    match faults.into_iter().flatten().min_by_key(|fault| fault.at_peer) {
        Some(fault) => Finding { check: "transfer", ..fault },
        None => Finding::ok("transfer", "it connects to itself, and sends, writes and reads"),
    }
}

fn locked_memory(context: &Context) -> Result<String> {
    context.alloc_pd()?.region(LARGE_REGISTRATION, Access::empty())?;
    Ok(format!("{} MiB can be registered", LARGE_REGISTRATION >> 20))
}

fn connection_manager(context: &Context, options: &Options) -> Result<String> {
    let listener = connect::listen(context, options.ib_port)?;
    Ok(format!("it listens on {}", listener.local_addr().ip()))
}
