//! One end's queues and memory.

use super::control::{Control, spin_for};
use super::cores::Spinner;
use super::memory::Memory;
use super::options::{Operation, Options, WORD};
use crate::manager::Manager;
use crate::tuning::INLINE_LIMIT;
use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    CompletionQueue, ConnectOptions, Context, Features, QueuePair, RemoteRegion, Request, RnrTimer,
    Transport,
};
use std::iter;
use std::time::Duration;

const TX_DEPTH: u32 = 128;
const RX_DEPTH: u32 = 512;
/// Where a send cannot wait for a receive, so that this is also the longest round.
const ROUND_RX_DEPTH: u32 = 8192;
/// As a count of retries.
const FOR_EVER: u8 = 7;

pub struct End {
    pub lanes: Vec<Lane>,
    pub cq: CompletionQueue,
    pub control: Control,
    pub memory: Memory,
    pub depths: Depths,
    pub manager: Option<Manager>,
    /// The messages that each lane has carried in the rounds so far.
    pub carried: u64,
    idle: Vec<QueuePair>,
}

/// A queue pair that is measured. Its counts run on from round to round.
pub struct Lane {
    pub qp: QueuePair,
    pub index: u32,
    /// The free slots of its send queue.
    pub room: u32,
    pub posted: u64,
    /// The receives that have been posted.
    pub offered: u64,
}

/// The limits of each lane.
#[derive(Clone, Copy)]
pub struct Depths {
    pub send: u32,
    pub recv: u32,
    pub inline: u32,
}

impl Depths {
    /// What was asked for, and for the rest as much of the default as the device has room for.
    fn new(context: &Context, options: &Options) -> Result<Self> {
        let device = context.attributes();
        let shares = device.max_cqe.saturating_sub(options.idle_qps.saturating_mul(2));
        let fitting = (shares / options.qps / 2).min(device.max_qp_wr).max(1);
        let send = options.tx_depth.unwrap_or(TX_DEPTH.min(fitting).max(options.post_list));
        let usual = if sends_can_wait(context) { RX_DEPTH } else { ROUND_RX_DEPTH };
        let recv = options.rx_depth.unwrap_or(usual.min(fitting));
        let most_inline = context.capabilities().max_inline_data;
        let inline = options.inline_size.unwrap_or(INLINE_LIMIT.min(most_inline).into());
        let qps = u64::from(options.qps) + u64::from(options.idle_qps);
        let longest = context.query_port(options.ib_port)?.max_msg_sz;
        for (flag, value, name, limit) in [
            ("-s", options.largest_size() as u64, "the port's longest message", longest),
            ("-l", options.post_list.into(), "the device's deepest queue", device.max_qp_wr),
            ("-l", options.post_list.into(), "-t", send),
            ("-t", send.into(), "the device's deepest queue", device.max_qp_wr),
            ("-r", recv.into(), "the device's deepest queue", device.max_qp_wr),
            ("-I", inline, "the device's limit", most_inline),
            ("-q plus --idle-qps", qps, "the limit here", device.max_qp.saturating_sub(1)),
        ] {
            ensure!(value <= limit.into(), "{flag} is {value}, but {name} is {limit}");
        }
        Ok(Self {
            send,
            recv: if options.operation == Operation::Send { recv } else { 0 },
            inline: if options.pushes() { inline as u32 } else { 0 },
        })
    }
}

pub fn sends_can_wait(context: &Context) -> bool {
    context.capabilities().features.contains(Features::RNR_RETRY)
}

pub fn is_iwarp(context: &Context) -> bool {
    context.device().transport() == Transport::IWARP
}

impl End {
    /// Sets up all that needs no peer, so that a bad option fails before one is waited for.
    pub fn new(options: &Options) -> Result<Self> {
        let context =
            options.device.as_deref().map_or_else(Context::open_default, Context::open)?;
        ensure!(
            options.operation != Operation::Atomic
                || context.capabilities().features.contains(Features::ATOMICS),
            "{} has no atomics",
            context.device().name()
        );
        let depths = Depths::new(&context, options)?;
        let mut path = ConnectOptions::default();
        path.port = options.ib_port;
        // A receiver that falls behind only slows its sender. The watchdog notices a dead one.
        path.rnr_retries = FOR_EVER;
        path.rnr_timer = RnrTimer::at_least(Duration::from_micros(500));

        let entries = u64::from(options.qps) * (u64::from(depths.send) + u64::from(depths.recv))
            + 2 * u64::from(options.idle_qps);
        let cq = context.create_cq(entries.try_into().unwrap_or(u32::MAX));
        let cq = cq.with_context(|| format!("no room for {entries} completions (-q, -t, -r)"))?;
        let pd = context.alloc_pd()?;
        let memory = Memory::new(&pd, options)?;
        let builder = pd.rc_queue_pair(&cq).send_pieces(1).recv_pieces(1).options(path.clone());
        let idle = builder.clone().depth(1).inline_bytes(0);
        let busy =
            builder.send_depth(depths.send).recv_depth(depths.recv).inline_bytes(depths.inline);

        let lane = |index| -> Result<Lane> {
            Ok(Lane { qp: busy.build()?, index, room: depths.send, posted: 0, offered: 0 })
        };
        let idle = |_| -> Result<QueuePair> {
            let mut qp = idle.build()?;
            qp.post_recv((), 0)?;
            Ok(qp)
        };
        Ok(Self {
            lanes: (0..options.qps).map(lane).collect::<Result<_>>()?,
            idle: (0..options.idle_qps).map(idle).collect::<Result<_>>()?,
            control: Control::new(&pd, &path)?,
            manager: Manager::if_needed(&context, options.ib_port)?,
            cq,
            memory,
            depths,
            carried: 0,
        })
    }

    pub fn queue_pairs(&self) -> impl Iterator<Item = &QueuePair> {
        iter::once(&self.control.qp).chain(self.lanes.iter().map(|lane| &lane.qp)).chain(&self.idle)
    }

    /// Waits until the writes that have completed have also arrived.
    ///
    /// On iWARP a write completes once TCP has it, and only a later read proves more.
    pub fn await_arrival(&mut self, target: RemoteRegion, spinner: Spinner) -> Result<()> {
        let Some(sink) = &self.memory.probe else { return Ok(()) };
        for lane in &mut self.lanes {
            // Not an empty one: while siw is sending, it checks that against its last request's key.
            let read = Request::read(sink.clone(), target.slice(..WORD as u64)?);
            lane.qp.post(read, 0).map_err(|rejected| rejected.error)?;
        }
        for _ in &self.lanes {
            spin_for(&mut self.cq, spinner)?.result()?;
        }
        Ok(())
    }

    /// Sends one message each way on every idle queue pair, so that the device has seen them work.
    pub fn use_idle_once(&mut self, mut spinner: Spinner) -> Result<()> {
        let mut completed = 0;
        for (index, qp) in self.idle.iter_mut().enumerate() {
            qp.post_send((), 0)?;
            // One at a time, as a burst on all of them would overflow a software device.
            while completed < 2 * (index as u64 + 1) {
                spin_for(&mut self.cq, spinner)?.result()?;
                completed += 1;
                spinner.progress(completed);
            }
        }
        Ok(())
    }
}
