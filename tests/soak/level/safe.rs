use super::{Done, Level, Peer, Post, Success};
use crate::fault::demand;
use crate::memory::{Memory, noise};
use crate::plan::Plan;
use crate::script::{Op, Request as Scripted, Shape, Span};
use rdma_verbs::service::{Rc, Service, Uc, Ud};
use rdma_verbs::{
    Buffer, BufferPool, CompletionQueue, Inline, Piece, Placement, Postable, ProtectionDomain,
    QueuePair, QueuePairBuilder, QueuePairHandle, QueuePairId, Request, Segment, SendBatch,
    SendQueue, SharedRecvQueue, Source, kind,
};
use rdma_verbs_tests::Result;
use std::iter;
use std::os::fd::BorrowedFd;

pub struct Safe<T: Service> {
    qps: Vec<QueuePair<T>>,
    ids: Vec<QueuePairId>,
    srq: Option<SharedRecvQueue<T>>,
    cq: CompletionQueue,
    pool: BufferPool,
}

/// What a request's memory is made from. An empty pool gives way to the other kinds.
pub struct Kit<'a> {
    memory: &'a Memory,
    pool: &'a mut BufferPool,
    peer: &'a Peer,
    strand: usize,
}

fn buffer_for(shape: Shape, pool: &mut BufferPool) -> Option<Buffer> {
    (shape == Shape::Buffer).then(|| pool.take().ok()).flatten()
}

/// Evaluates `$post` with `$source` as the request's payload, in the request's shape.
macro_rules! with_source {
    ($kit:ident, $request:ident, |$source:ident| $post:expr) => {{
        let (frozen, payload) = (&$kit.memory.noise, $request.payload);
        if let Some(mut $source) = buffer_for($request.shape, $kit.pool) {
            $source.extend_from_slice(&noise()[payload.range()])?;
            $post
        } else if $request.shape == Shape::Inline {
            let $source = Inline(&noise()[payload.range()]);
            $post
        } else if $request.shape == Shape::List {
            let [first, second] = payload.parts();
            let $source: Vec<Piece> =
                vec![frozen.slice(first)?.into(), frozen.slice(second)?.into()];
            $post
        } else {
            let $source = frozen.slice(payload.range())?;
            $post
        }
    }};
}

/// Evaluates `$post` with `$sink` as the memory for `$span`.
macro_rules! with_sink {
    ($memory:expr, $pool:expr, $span:expr, $shape:expr, |$sink:ident| $post:expr) => {{
        let local = &$memory.local;
        if let Some($sink) = buffer_for($shape, $pool) {
            $post
        } else if $shape == Shape::List {
            let [first, second] = $span.parts();
            let $sink: Vec<Piece> = vec![local.slice(first)?.into(), local.slice(second)?.into()];
            $post
        } else {
            let $sink = local.slice($span.range())?;
            $post
        }
    }};
}

/// A send queue, or a batch on one.
trait Poster<T> {
    fn put<K: kind::CarriedBy<T>>(
        &mut self,
        request: Request<K, impl Postable>,
        id: u64,
    ) -> Result<()>;

    fn put_as<K: kind::CarriedBy<T>>(
        &mut self,
        request: Request<K, impl Postable>,
        (id, scripted): (u64, &Scripted),
    ) -> Result<()> {
        self.put(if scripted.is_fenced { request.fenced() } else { request }, id)
    }

    fn put_outgoing<K: kind::CarriedBy<T> + kind::Outgoing>(
        &mut self,
        request: Request<K, impl Source>,
        line: (u64, &Scripted),
    ) -> Result<()> {
        self.put_as(line.1.imm.into_iter().fold(request, Request::with_imm), line)
    }
}

impl<T: Service> Poster<T> for SendQueue<T> {
    #[inline(never)]
    fn put<K: kind::CarriedBy<T>>(
        &mut self,
        request: Request<K, impl Postable>,
        id: u64,
    ) -> Result<()> {
        Ok(self.post(request, id).map_err(|rejected| rejected.error)?)
    }
}

impl<T: Service> Poster<T> for SendBatch<'_, T> {
    #[inline(never)]
    fn put<K: kind::CarriedBy<T>>(
        &mut self,
        request: Request<K, impl Postable>,
        id: u64,
    ) -> Result<()> {
        Ok(self.post(request, id).map_err(|rejected| rejected.error)?)
    }
}

fn send_or_write<T>(to: &mut impl Poster<T>, line: (u64, &Scripted), kit: &mut Kit) -> Result<()>
where
    kind::Send: kind::CarriedBy<T>,
    kind::Write: kind::CarriedBy<T>,
{
    let request = line.1;
    with_source!(kit, request, |source| match request.op {
        Op::Send => to.put_outgoing(Request::send(source), line),
        _ => to.put_outgoing(Request::write(source, kit.peer.range(request)?), line),
    })
}

fn reliable(to: &mut impl Poster<Rc>, line: (u64, &Scripted), kit: &mut Kit) -> Result<()> {
    let (request, memory) = (line.1, kit.memory);
    let (remote, word) = (kit.peer.range(request), || memory.local.slice(request.sink.range()));
    match request.op {
        Op::Read | Op::ReadBack => {
            with_sink!(memory, kit.pool, request.sink, request.shape, |sink| to
                .put_as(Request::read(sink, remote?), line))
        }
        Op::FetchAdd => to.put_as(Request::fetch_add(word()?, remote?, request.operand), line),
        Op::CompareSwap => {
            let swap = Request::compare_swap(word()?, remote?, request.compared, request.operand);
            to.put_as(swap, line)
        }
        Op::AtomicWrite => to.put_as(Request::atomic_write(remote?, request.operand), line),
        Op::Flush => to.put_as(Request::flush(remote?, Placement::Global), line),
        Op::SendInvalidate => {
            let source = memory.noise.slice(request.payload.range())?;
            to.put_as(Request::send_and_invalidate(source, kit.peer.window()), line)
        }
        _ => send_or_write(to, line, kit),
    }
}

fn segments(queue: &mut SendQueue, (id, request): (u64, &Scripted), kit: &Kit) -> Result<()> {
    let [first, second] = if request.is_write() { request.payload } else { request.sink }.parts();
    let segments = [(0, first.clone()), (first.len(), second)].map(|(at, part)| Segment {
        local_offset: part.start,
        remote_offset: at as u64,
        length: part.len() as u32,
    });
    let (remote, Memory { noise, local, .. }) = (kit.peer.range(request)?, kit.memory);
    let posted = match request.op {
        Op::Write => {
            queue.post_write_segments(noise.clone(), remote, &segments, id).map_err(|r| r.error)
        }
        Op::WriteAndNotify => {
            let notice = &noise[request.notice().range()];
            let posted =
                queue.post_write_segments_and_notify(noise.clone(), remote, &segments, notice, id);
            posted.map_err(|rejected| rejected.error)
        }
        _ => queue.post_read_segments(local.clone(), remote, &segments, id).map_err(|r| r.error),
    }?;
    demand!(posted == 2, "the queue has room for both segments, but took {posted}");
    Ok(())
}

/// A service, with the requests that it carries.
pub trait Carrier: Service {
    fn builder(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Self>;

    /// Only RC has batches here, as each kind of post takes long to compile.
    fn post(
        queue: &mut SendQueue<Self>,
        id: u64,
        requests: &[Scripted],
        kit: &mut Kit,
    ) -> Result<()>;
}

impl Carrier for Rc {
    fn builder(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        pd.rc_queue_pair(cq)
    }

    fn post(queue: &mut SendQueue, id: u64, requests: &[Scripted], kit: &mut Kit) -> Result<()> {
        match requests {
            [one] if one.shape == Shape::Segments => segments(queue, (id, one), kit),
            [one] => reliable(queue, (id, one), kit),
            many => {
                let mut batch = queue.batch();
                (id..).zip(many).try_for_each(|line| reliable(&mut batch, line, kit))
            }
        }
    }
}

impl Carrier for Uc {
    fn builder(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        pd.uc_queue_pair(cq)
    }

    fn post(
        queue: &mut SendQueue<Self>,
        id: u64,
        requests: &[Scripted],
        kit: &mut Kit,
    ) -> Result<()> {
        (id..).zip(requests).try_for_each(|line| send_or_write(queue, line, kit))
    }
}

impl Carrier for Ud {
    fn builder(pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder<Self> {
        pd.ud_queue_pair(cq)
    }

    fn post(
        queue: &mut SendQueue<Self>,
        id: u64,
        requests: &[Scripted],
        kit: &mut Kit,
    ) -> Result<()> {
        for (id, request) in (id..).zip(requests) {
            let destination = kit.peer.destination(kit.strand, request);
            with_source!(kit, request, |source| queue
                .put_outgoing(Request::send(source).to(destination), (id, request)))?;
        }
        Ok(())
    }
}

impl<T: Carrier> Safe<T> {
    pub fn new(pd: &ProtectionDomain, plan: &Plan, side: usize) -> Result<Self> {
        let (cq, limits) = (pd.context().create_cq(plan.completions())?, plan.limits());
        let srq = || SharedRecvQueue::new(pd, &cq, limits.recv_depth, limits.recv_pieces);
        let srq = plan.ends[side].shares_receives.then(srq).transpose()?;
        let builder = T::builder(pd, &cq)
            .send_depth(limits.send_depth)
            .recv_depth(limits.recv_depth)
            .inline_bytes(limits.inline_bytes)
            .options(plan.options());
        let builder = srq.iter().fold(builder, |builder, srq| builder.shared_recv_queue(srq));
        let qps: Vec<_> = (0..plan.strands).map(|_| builder.build()).collect::<Result<_, _>>()?;
        let pool = pd.buffer_pool((plan.area / plan.longest).min(256), plan.longest)?;
        Ok(Self { ids: qps.iter().map(|qp| qp.id()).collect(), qps, srq, cq, pool })
    }
}

impl<T: Carrier> Level for Safe<T> {
    fn handle(&self, strand: usize) -> &QueuePairHandle {
        &self.qps[strand]
    }

    fn post(&mut self, post: Post<'_>, memory: &mut Memory) -> Result<()> {
        let Post { strand, first_id, requests, peer } = post;
        let mut kit = Kit { memory, pool: &mut self.pool, peer, strand };
        T::post(&mut self.qps[strand].send, first_id, requests, &mut kit)
    }

    fn post_recv(
        &mut self,
        queue: usize,
        id: u64,
        sink: (Span, Shape),
        memory: &Memory,
    ) -> Result<()> {
        Ok(with_sink!(memory, &mut self.pool, sink.0, sink.1, |sink| match &mut self.srq {
            Some(srq) => srq.post_recv(sink, id).map_err(|rejected| rejected.error),
            None => self.qps[queue].post_recv(sink, id).map_err(|rejected| rejected.error),
        })?)
    }

    fn poll(&mut self, into: &mut Vec<Done>) {
        for completion in self.cq.poll() {
            let (opcode, imm) = (completion.opcode(), completion.imm());
            let invalidated = completion.invalidated();
            let outcome = completion.result().map_err(|error| error.status());
            let outcome = outcome.map(|length| Success { opcode, length, imm, invalidated });
            let strand = self.ids.iter().position(|&id| id == completion.queue_pair());
            into.push(Done {
                id: completion.tag(),
                strand,
                outcome,
                buffer: completion.into_buffer(),
            });
        }
    }

    fn arm(&mut self, into: &mut Vec<Done>) -> Result<BorrowedFd<'_>> {
        while into.is_empty() && !self.cq.arm()? {
            self.poll(into);
        }
        Ok(self.cq.event_fd()?)
    }

    fn resize_cq(&mut self, capacity: u32) -> Result<()> {
        Ok(self.cq.resize(capacity)?)
    }

    fn resize_srq(&mut self, _: u32) -> Result<bool> {
        Ok(false)
    }

    fn set_srq_limit(&mut self, limit: u32) -> Result<bool> {
        Ok(self.srq.as_ref().map(|srq| srq.set_limit(limit)).transpose()?.is_some())
    }

    fn reset(&mut self) -> Result<()> {
        Ok(self.qps.iter_mut().try_for_each(QueuePair::reset)?)
    }

    fn close(&mut self) {
        self.qps.clear();
        self.srq = None;
    }

    fn check_idle(&mut self) -> Result<()> {
        let buffers: Vec<_> = iter::from_fn(|| self.pool.take().ok()).collect();
        let (back, all) = (buffers.len(), self.pool.count());
        demand!(back == all, "{back} of {all} buffers are back in their pool");
        Ok(())
    }
}
