//! One end's queues and memory, and the timed loop.

use super::Options;
use super::check::Checker;
use super::wire::Address;
use crate::link::Role;
use crate::tuning::{INLINE_LIMIT, POLLS_PER_YIELD};
use crate::watchdog::Watchdog;
use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    Access, Buffer, Completion, CompletionQueue, ConnectOptions, Context, Endpoint, Gid, GidType,
    Inline, LinkLayer, Payload, QueuePair,
};
use std::thread;

pub struct End {
    pub qp: QueuePair,
    pub link_layer: LinkLayer,
    pub size: usize,
    cq: CompletionQueue,
    path: ConnectOptions,
    /// The message to send. The queue pair holds it while a send that is not inline is under way.
    outgoing: Option<Buffer>,
    inline: bool,
}

impl End {
    /// Sets up all that needs no peer, so that a bad option fails before one is waited for.
    pub fn new(options: &Options) -> Result<Self> {
        let context =
            options.device.as_deref().map_or_else(Context::open_default, Context::open)?;
        let port = context.query_port(options.ib_port)?;
        let (size, longest) = (options.size, port.max_msg_sz);
        ensure!(
            size <= longest.into(),
            "-s is {size}, but the port's longest message is {longest}"
        );
        if let Some(index) = options.gid_index {
            context.query_gid(options.ib_port, index)?;
        }
        let mut path = ConnectOptions::default();
        path.port = options.ib_port;
        path.mtu = Some(options.mtu);
        path.service_level = options.service_level;
        path.access = Access::empty();

        let inline = size <= context.capabilities().max_inline_data.min(INLINE_LIMIT).into();
        let pd = context.alloc_pd()?;
        let cq = context.create_cq(options.rx_depth + 1);
        let cq = cq.with_context(|| format!("no room for {} receives (-r)", options.rx_depth))?;
        let mut qp = pd
            .rc_queue_pair(&cq)
            .send_depth(1)
            .recv_depth(options.rx_depth)
            .send_pieces(1)
            .recv_pieces(1)
            .inline_bytes(if inline { size as u32 } else { 0 })
            .options(path.clone())
            .build()?;
        qp.endpoint()?;

        // Only one message is ever on its way, so all receives share one region.
        let size = size as usize;
        let incoming = pd.region(size.max(1), Access::empty())?.slice(..size)?;
        for _ in 0..options.rx_depth {
            qp.post_recv(incoming.clone(), 0)?;
        }
        let mut outgoing = pd.buffer(size.max(1))?;
        outgoing.resize(size, 0)?;
        let link_layer = port.link_layer;
        Ok(Self { qp, link_layer, size, cq, path, outgoing: Some(outgoing), inline })
    }

    pub fn context(&self) -> &Context {
        self.cq.context()
    }

    /// Settles on one local GID, as the handshake has room for no more.
    pub fn address(&self, gid: Gid) -> Result<Address> {
        let mut path = self.path.clone();
        path.gid = Some(gid);
        self.qp.init(&path)?;
        let Endpoint { lid, qp_number, psn, .. } = self.qp.endpoint()?;
        Ok(Address { lid, qp_number, psn, gid })
    }

    pub fn connect(&self, remote: &Address, gid_type: GidType) -> Result<()> {
        let mut peer = Endpoint::new(remote.qp_number, remote.psn, [(remote.gid, gid_type)]);
        peer.lid = remote.lid;
        peer.mtu = self.qp.endpoint()?.mtu;
        Ok(self.qp.connect(&peer)?)
    }

    /// Makes the round trips. The client serves first.
    pub fn play(
        &mut self,
        role: Role,
        options: &Options,
        mut checker: Option<Checker>,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let (iters, lead) = (options.iters, u64::from(role == Role::Client));
        let (mut sent, mut acknowledged, mut received) = (0, 0, 0);
        while acknowledged < iters || received < iters {
            if sent == acknowledged && sent < iters && sent < received + lead {
                self.send(checker.as_mut())?;
                sent += 1;
            }
            let completion =
                if options.events { watchdog.wait(&mut self.cq)? } else { self.spin(watchdog)? };
            let length = completion.result()?;
            match completion.into_payload() {
                Payload::Region(incoming) => {
                    let size = self.size;
                    ensure!(length == size, "the peer sent {length} bytes, but -s is {size} here");
                    if let Some(checker) = &mut checker {
                        checker.verify(&incoming)?;
                    }
                    self.qp.post_recv(incoming, 0)?;
                    received += 1;
                    watchdog.note(received);
                }
                Payload::Buffer(outgoing) => {
                    self.outgoing = Some(outgoing);
                    acknowledged += 1;
                }
                _inline => acknowledged += 1,
            }
        }
        Ok(())
    }

    fn send(&mut self, checker: Option<&mut Checker>) -> Result<()> {
        let mut message = self.outgoing.take().expect("the last send has completed");
        if let Some(checker) = checker {
            checker.fill(&mut message);
        }
        if self.inline {
            let message = self.outgoing.insert(message);
            self.qp.post_send(Inline(message), 0)?;
        } else {
            self.qp.post_send(message, 0)?;
        }
        Ok(())
    }

    fn spin(&mut self, watchdog: &Watchdog) -> Result<Completion> {
        loop {
            for _ in 0..POLLS_PER_YIELD {
                if let Some(completion) = self.cq.poll().next() {
                    return Ok(completion);
                }
            }
            watchdog.check()?;
            thread::yield_now();
        }
    }
}
