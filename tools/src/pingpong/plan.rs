//! The options, with defaults that fit the transport and the device.

use super::options::{Options, Transport};
use anyhow::{Result, bail, ensure};
use rdma_verbs::{Context, Features, Mtu};

const RX_DEPTH: u32 = 500;
const SRQ_LANES: u32 = 16;
/// What the receives of several lanes may take by default. It suits the usual limit on locked memory.
const RECEIVE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy)]
pub struct Plan {
    pub transport: Transport,
    pub size: usize,
    /// Over all lanes.
    pub iters: u64,
    /// None where the transport or the device has no use for one.
    pub mtu: Option<Mtu>,
    /// The queue pairs, on each of which one message travels to and fro.
    pub lanes: u32,
    pub rx_depth: u32,
}

impl Plan {
    pub fn new(options: &Options, context: &Context) -> Result<Self> {
        refuse_misfits(options, context)?;
        let (transport, port) = (options.transport, context.query_port(options.ib_port)?);
        let (usual, longest, limit) = match (transport, port.active_mtu.bytes()) {
            (Transport::Ud, Some(mtu)) => {
                (mtu.min(1024), mtu, "a datagram is one packet, and the port's MTU")
            }
            _ => (4096, port.max_msg_sz, "the port's longest message"),
        };
        let size = options.size.unwrap_or(usual.into());
        ensure!(size <= longest.into(), "-s is {size}, but {limit} is {longest}");

        let device = context.attributes();
        let (lanes, deepest) = match transport {
            Transport::Srq => (options.lanes.unwrap_or(SRQ_LANES), device.max_srq_wr),
            _ => (1, device.max_qp_wr),
        };
        let affordable = if lanes == 1 { u64::MAX } else { RECEIVE_BYTES / size.max(1) };
        let fitting = affordable.min(RX_DEPTH.min(deepest).into()) as u32;
        let rx_depth = options.rx_depth.unwrap_or(fitting.max(lanes));
        ensure!(
            lanes <= rx_depth,
            "-r is {rx_depth}, but {lanes} queue pairs (-q) need a receive each"
        );

        let has_mtu = transport != Transport::Ud && by_endpoints(context);
        let mtu = has_mtu.then(|| options.mtu.unwrap_or(Mtu::BYTES_1024.min(port.active_mtu)));
        Ok(Self { transport, size: size as usize, iters: options.iters, mtu, lanes, rx_depth })
    }
}

fn by_endpoints(context: &Context) -> bool {
    context.capabilities().features.contains(Features::ENDPOINT_CONNECT)
}

fn refuse_misfits(options: &Options, context: &Context) -> Result<()> {
    let (transport, name) = (options.transport, context.device().name());
    let needed = match transport {
        Transport::Rc => Features::empty(),
        Transport::Uc => Features::UNRELIABLE_CONNECTED,
        Transport::Ud => Features::DATAGRAMS,
        Transport::Srq => Features::SHARED_RECV_QUEUES,
    };
    let features = context.capabilities().features;
    ensure!(
        features.contains(needed),
        "--transport {transport} needs {needed}, which {name:?} lacks"
    );
    ensure!(
        options.lanes.is_none() || transport == Transport::Srq,
        "-q is for --transport srq only"
    );
    ensure!(options.mtu.is_none() || transport != Transport::Ud, "-m is not for --transport ud");
    for (flag, given) in [
        ("-g", options.gid_index.is_some()),
        ("-m", options.mtu.is_some()),
        ("-l", options.service_level != 0),
    ] {
        if given && !by_endpoints(context) {
            bail!("{flag} is not for {name:?}, whose connections run on TCP");
        }
    }
    options.gid_index.map(|index| context.query_gid(options.ib_port, index)).transpose()?;
    Ok(())
}
