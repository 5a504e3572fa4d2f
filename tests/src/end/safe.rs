use super::{End, Op, Report, Setup};
use rdma_verbs::raw::SendFlags;
use rdma_verbs::{
    CompletionQueue, Inline, Piece, PostError, ProtectionDomain, QueuePair, QueuePairBuilder,
    QueuePairHandle, Region, Request, Sink, Source, Status,
};
use std::time::Duration;

/// An end at the safe level.
#[derive(Debug)]
pub struct Safe {
    /// The queue pair.
    pub qp: QueuePair,
    /// Where both of its queues complete. It has no room to spare.
    pub cq: CompletionQueue,
}

impl Setup {
    /// Builds queue pairs like this on `cq`.
    pub fn builder(&self, pd: &ProtectionDomain, cq: &CompletionQueue) -> QueuePairBuilder {
        pd.rc_queue_pair(cq)
            .send_depth(self.limits.send_depth)
            .recv_depth(self.limits.recv_depth)
            .send_pieces(self.limits.send_pieces)
            .recv_pieces(self.limits.recv_pieces)
            .inline_bytes(self.limits.inline_bytes)
            .options(self.options.clone())
    }
}

/// Evaluates `$post` with `$memory` as the payload that a program would use for that many pieces.
macro_rules! with_payload {
    ($pieces:expr, |$memory:ident| $post:expr) => {
        match $pieces {
            [] => (|$memory| $post)(()),
            [one] => (|$memory| $post)(one.clone()),
            many => (|$memory| $post)(many.iter().cloned().map(Piece::from).collect::<Vec<_>>()),
        }
    };
}

impl Safe {
    fn post_outgoing(
        &mut self,
        id: u64,
        op: Op,
        source: impl Source,
        flags: SendFlags,
    ) -> Result<(), PostError> {
        macro_rules! post {
            ($request:expr) => {{
                let mut request = $request;
                if let Op::SendImm(imm) | Op::WriteImm(_, imm) = op {
                    request = request.with_imm(imm);
                }
                if flags.contains(SendFlags::SOLICITED) {
                    request = request.solicited();
                }
                self.post_request(id, request, flags)
            }};
        }
        match op {
            Op::Send | Op::SendImm(_) => post!(Request::send(source)),
            Op::Write(to) | Op::WriteImm(to, _) => post!(Request::write(source, to)),
            _ => panic!("{op:?} takes no source"),
        }
    }

    fn post_any(
        &mut self,
        id: u64,
        op: Op,
        memory: impl Source + Sink,
        flags: SendFlags,
    ) -> Result<(), PostError> {
        let request = match op {
            Op::Read(from) => Request::read(memory, from),
            Op::FetchAdd(word, add) => Request::fetch_add(memory, word, add),
            Op::CompareSwap(word, old, new) => Request::compare_swap(memory, word, old, new),
            _ => return self.post_outgoing(id, op, memory, flags),
        };
        self.post_request(id, request, flags)
    }

    fn post_request<K: rdma_verbs::kind::CarriedBy>(
        &mut self,
        id: u64,
        request: Request<K, impl Source>,
        flags: SendFlags,
    ) -> Result<(), PostError> {
        let request = if flags.contains(SendFlags::FENCE) { request.fenced() } else { request };
        self.qp.post(request, id).map_err(|rejected| rejected.error)
    }
}

impl End for Safe {
    const COUNTS_ITS_REQUESTS: bool = true;

    fn new(pd: ProtectionDomain, setup: &Setup) -> rdma_verbs::Result<Self> {
        let depths = setup.limits.send_depth + setup.limits.recv_depth;
        let cq = pd.context().create_cq(depths.clamp(1, pd.context().attributes().max_cqe))?;
        Ok(Self { qp: setup.builder(&pd, &cq).build()?, cq })
    }

    fn handle(&self) -> &QueuePairHandle {
        &self.qp
    }

    fn recv(&mut self, id: u64, pieces: &[Region]) -> Result<(), PostError> {
        with_payload!(pieces, |sink| self.qp.post_recv(sink, id).map_err(|rejected| rejected.error))
    }

    fn post_with(
        &mut self,
        id: u64,
        op: Op,
        pieces: &[Region],
        flags: SendFlags,
    ) -> Result<(), PostError> {
        with_payload!(pieces, |memory| self.post_any(id, op, memory, flags))
    }

    fn post_inline(&mut self, id: u64, op: Op, bytes: &[u8]) -> Result<(), PostError> {
        self.post_outgoing(id, op, Inline(bytes), SendFlags::empty())
    }

    fn wait(&mut self, timeout: Duration) -> Option<(u64, Result<Report, Status>)> {
        let completion = self.cq.wait(timeout).expect("the wait works").next()?;
        assert_eq!(completion.queue_pair(), self.qp.id());
        let (opcode, imm) = (completion.opcode(), completion.imm());
        let report = completion.result().map(|length| Report { opcode, length, imm });
        Some((completion.tag(), report.map_err(|error| error.status())))
    }
}
