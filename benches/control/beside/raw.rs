//! The raw level.
#![allow(unsafe_code)]

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use rdma_verbs::raw::cm::{Event, EventChannel, EventKind, Id, Parameters};
use rdma_verbs::raw::{
    CompletionChannel, CompletionQueue, CompletionQueueHandle, CqOptions, MemoryRegion, QueuePair,
};
use rdma_verbs::{
    ConnectOptions, Memory, ProtectionDomain, QpState, QueueLimits, QueuePairHandle, Transport,
};

use super::worker::{ACCESS, CQ_ENTRIES, Level, TIMEOUT};

pub struct Raw {
    _listener: Id,
    address: SocketAddr,
    server: EventChannel,
    client: EventChannel,
    pd: ProtectionDomain,
    cq: CompletionQueueHandle,
}

impl Level for Raw {
    type QueuePair = QueuePair;

    fn open(address: IpAddr) -> Result<Self> {
        let (server, client) = (EventChannel::new()?, EventChannel::new()?);
        let listener = server.create_id();
        listener.bind((address, 0).into())?;
        listener.listen(0)?;
        let address = listener.addresses()?.local.context("the listener has no address")?;
        let context = listener.device()?.context("the listener has no device")?.0.open()?;
        let (pd, cq) = (context.alloc_pd()?, CompletionQueue::create(&context, CQ_ENTRIES)?);
        Ok(Self { _listener: listener, address, server, client, pd, cq: cq.handle() })
    }

    fn pd(&self) -> &ProtectionDomain {
        &self.pd
    }

    fn register(&self, mut memory: Memory) -> Result<Memory> {
        // SAFETY: the registration ends at once, and no peer learns its key.
        unsafe { MemoryRegion::register(&self.pd, memory.as_mut_ptr(), memory.len(), ACCESS) }?
            .deregister()?;
        Ok(memory)
    }

    fn cycle_cq(&self, has_channel: bool) -> Result<()> {
        let (context, mut options) = (self.pd.context(), CqOptions::default());
        options.channel = has_channel.then(|| CompletionChannel::create(context)).transpose()?;
        Ok(CompletionQueue::create_with(context, CQ_ENTRIES, &options).map(drop)?)
    }

    fn create_qp(&self) -> Result<QueuePair> {
        let qp = QueuePair::create_rc(&self.pd, &self.cq, &self.cq, QueueLimits::default())?;
        qp.init(&ConnectOptions::default())?;
        Ok(qp)
    }

    fn dial(&self, connected: impl FnOnce(&QueuePairHandle) -> Result<()>) -> Result<()> {
        let id = self.client.create_id();
        id.resolve_addr(None, self.address, TIMEOUT)?;
        expect(&self.client, EventKind::ADDR_RESOLVED)?;
        id.resolve_route(TIMEOUT)?;
        expect(&self.client, EventKind::ROUTE_RESOLVED)?;
        let qp = self.create_qp()?;
        id.connect(&terms(&qp))?;
        if self.is_iwarp() {
            expect(&self.client, EventKind::ESTABLISHED)?;
            self.make_ready(&id, &qp)?;
        } else {
            expect(&self.client, EventKind::CONNECT_RESPONSE)?;
            self.make_ready(&id, &qp)?;
            id.establish()?;
        }
        connected(&qp)?;
        id.disconnect()?;
        expect(&self.client, EventKind::DISCONNECTED).map(drop)
    }

    fn answer(&self, connected: impl FnOnce() -> Result<()>) -> Result<()> {
        let request = expect(&self.server, EventKind::CONNECT_REQUEST)?.request;
        let (id, qp) = (request.context("the request has no id")?, self.create_qp()?);
        self.make_ready(&id, &qp)?;
        id.accept(&terms(&qp))?;
        expect(&self.server, EventKind::ESTABLISHED)?;
        connected()?;
        expect(&self.server, EventKind::DISCONNECTED).map(drop)
    }
}

impl Raw {
    fn is_iwarp(&self) -> bool {
        self.pd.context().device().transport() == Transport::IWARP
    }

    /// INIT comes again, as in librdmacm: the peer's rights are known only now.
    fn make_ready(&self, id: &Id, qp: &QueuePairHandle) -> rdma_verbs::Result<()> {
        if self.is_iwarp() {
            return id.adopt(qp, &terms(qp));
        }
        let steps = [QpState::INIT, QpState::RTR, QpState::RTS];
        steps.into_iter().try_for_each(|state| qp.modify(&id.init_qp_attr(state)?))
    }
}

fn terms(qp: &QueuePairHandle) -> Parameters {
    Parameters {
        qp_number: qp.number(),
        initiator_depth: 16,
        responder_depth: 16,
        retries: 6,
        rnr_retries: 6,
        ..Parameters::default()
    }
}

fn expect(channel: &EventChannel, kind: EventKind) -> Result<Event> {
    let event = channel.wait_event(TIMEOUT)?.with_context(|| format!("no {kind:?} has come"))?;
    ensure!(event.kind == kind, "{:?} has come instead of {kind:?}", event.kind);
    Ok(event)
}
