//! One end's queues and memory, and the timed loop.

use super::Options;
use super::check::Checker;
use super::plan::Plan;
use super::queues::Queues;
use crate::link::Role;
use crate::manager::Manager;
use crate::tuning::{INLINE_LIMIT, POLLS_PER_YIELD};
use crate::watchdog::Watchdog;
use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    Access, Buffer, Completion, CompletionQueue, ConnectOptions, Context, Inline, LinkLayer,
    Payload, PostError, QueuePairHandle, Region,
};
use std::thread;

pub struct End {
    pub plan: Plan,
    pub queues: Queues,
    pub manager: Option<Manager>,
    pub link_layer: LinkLayer,
    /// The messages that have come so far.
    pub received: u64,
    cq: CompletionQueue,
    lanes: Vec<Lane>,
    inline: bool,
}

struct Lane {
    /// The message to send. The queue pair holds it while a send that is not inline is under way.
    outgoing: Option<Buffer>,
    is_our_turn: bool,
    is_sending: bool,
}

impl End {
    /// Sets up all that needs no peer, so that a bad option fails before one is waited for.
    pub fn new(options: &Options) -> Result<Self> {
        let context =
            options.device.as_deref().map_or_else(Context::open_default, Context::open)?;
        let plan @ Plan { size, lanes, rx_depth, .. } = Plan::new(options, &context)?;
        let mut path = ConnectOptions::default();
        path.port = options.ib_port;
        path.mtu = plan.mtu;
        path.service_level = options.service_level;
        path.access = Access::empty();

        let inline = size <= context.capabilities().max_inline_data.min(INLINE_LIMIT) as usize;
        let pd = context.alloc_pd()?;
        let cq = context.create_cq(rx_depth.saturating_add(lanes));
        let cq = cq.with_context(|| format!("no room for {rx_depth} receives (-r)"))?;
        let mut queues = Queues::new(&pd, &cq, &plan, path, if inline { size as u32 } else { 0 })?;
        let manager = Manager::if_needed(&context, options.ib_port)?;
        if manager.is_none() {
            queues.handles[0].endpoint()?;
        }

        // On one lane only one message is ever on its way, so all receives share one place.
        let places = if lanes == 1 { 1 } else { rx_depth as usize };
        let incoming = pd.region(size.saturating_mul(places).max(1), Access::empty())?;
        for start in (0..rx_depth as usize).map(|receive| receive % places * size) {
            queues.post_recv(incoming.slice(start..start + size)?)?;
        }
        let mut pool = pd.buffer_pool(lanes as usize, size.max(1))?;
        let lane = |_| {
            let mut outgoing = pool.take()?;
            outgoing.resize(size, 0)?;
            Ok(Lane { outgoing: Some(outgoing), is_our_turn: false, is_sending: false })
        };
        let lanes = (0..lanes).map(lane).collect::<Result<_>>()?;
        let link_layer = context.query_port(options.ib_port)?.link_layer;
        Ok(Self { plan, queues, manager, link_layer, received: 0, cq, lanes, inline })
    }

    pub fn context(&self) -> &Context {
        self.cq.context()
    }

    /// Makes the round trips. The client serves first, on every lane.
    pub fn play(
        &mut self,
        role: Role,
        events: bool,
        checker: Option<Checker>,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let result = self.rally(role, events, checker, watchdog);
        if result.as_ref().is_err_and(|error| error.is::<PostError>()) {
            // A queue pair that refuses work has failed, and a completion says why.
            self.cq.poll().try_for_each(|completion| completion.result().map(drop))?;
        }
        result
    }

    fn rally(
        &mut self,
        role: Role,
        events: bool,
        mut checker: Option<Checker>,
        watchdog: &Watchdog,
    ) -> Result<()> {
        let iters = self.plan.iters;
        let (mut sent, mut acknowledged) = (0, 0);
        if role == Role::Client {
            sent = iters.min(self.plan.lanes.into());
            (0..sent as usize).try_for_each(|lane| self.send(lane, checker.as_mut()))?;
        }
        while acknowledged < iters || self.received < iters {
            let completion =
                if events { watchdog.wait(&mut self.cq)? } else { self.spin(watchdog)? };
            let length = completion.result()?;
            let owns = |qp: &_| completion.queue_pair() == QueuePairHandle::id(qp);
            let lane =
                self.queues.handles.iter().position(owns).context("a stray completion came")?;
            match completion.into_payload() {
                Payload::Region(place) => {
                    self.take_in(lane, place, length, checker.as_mut())?;
                    watchdog.note(self.received);
                    // A lane that it has aborted does not stop the others.
                    watchdog.check()?;
                }
                payload => {
                    if let Payload::Buffer(outgoing) = payload {
                        self.lanes[lane].outgoing = Some(outgoing);
                    }
                    self.lanes[lane].is_sending = false;
                    acknowledged += 1;
                }
            }
            if sent < iters && self.lanes[lane].is_our_turn && !self.lanes[lane].is_sending {
                self.send(lane, checker.as_mut())?;
                sent += 1;
            }
        }
        Ok(())
    }

    fn take_in(
        &mut self,
        lane: usize,
        place: Region,
        length: usize,
        checker: Option<&mut Checker>,
    ) -> Result<()> {
        let size = self.plan.size;
        ensure!(length == size, "the peer sent {length} bytes, but -s is {size} here");
        if let Some(checker) = checker {
            checker.verify(lane, &place)?;
        }
        self.received += 1;
        self.lanes[lane].is_our_turn = true;
        self.queues.post_recv(place)
    }

    fn send(&mut self, index: usize, checker: Option<&mut Checker>) -> Result<()> {
        let lane = &mut self.lanes[index];
        (lane.is_our_turn, lane.is_sending) = (false, true);
        let mut message = lane.outgoing.take().expect("the last send has completed");
        if let Some(checker) = checker {
            checker.fill(index, &mut message);
        }
        if self.inline {
            self.queues.post_send(index, Inline(lane.outgoing.insert(message)))
        } else {
            self.queues.post_send(index, message)
        }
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
