#![allow(unsafe_code)]

use super::{End, Op, Report, Setup};
use rdma_verbs::raw::{
    CompletionChannel, CompletionQueue, CqOptions, LocalKey, QueuePair, SendFlags, SendOperation,
    SendRequest, Sge,
};
use rdma_verbs::{PostError, ProtectionDomain, QueuePairHandle, Region, Status};
use std::time::{Duration, Instant};

/// Room for every queue that a case makes, after the device has rounded it up.
const CQ_CAPACITY: u32 = 512;

/// An end at the raw level.
#[derive(Debug)]
pub struct Raw {
    /// The queue pair.
    pub qp: QueuePair,
    /// Where both of its queues complete.
    pub cq: CompletionQueue,
    /// Where that queue's events go.
    pub channel: CompletionChannel,
    /// All that was posted. It is dropped after the queue pair.
    posted: Vec<Region>,
}

impl Raw {
    /// Makes one in RESET.
    pub fn in_reset(pd: &ProtectionDomain, setup: &Setup) -> rdma_verbs::Result<Self> {
        let channel = CompletionChannel::create(pd.context())?;
        let mut options = CqOptions::default();
        options.channel = Some(channel.clone());
        let cq = CompletionQueue::create_with(pd.context(), CQ_CAPACITY, &options)?;
        let qp = QueuePair::create_rc(pd, &cq, &cq, setup.limits)?;
        Ok(Self { qp, cq, channel, posted: Vec::new() })
    }

    /// A scatter list for memory that this end then keeps alive. Regions lend no references, so
    /// the device may use it at any time.
    pub fn lend(&mut self, pieces: &[Region]) -> Vec<Sge> {
        self.posted.extend_from_slice(pieces);
        pieces.iter().map(|piece| piece.sge().expect("the piece is under 4 GiB")).collect()
    }

    /// Posts a request with exactly these flags, so it may be unsignalled.
    pub fn post_exactly(
        &mut self,
        id: u64,
        op: Op,
        pieces: &[Region],
        flags: SendFlags,
    ) -> Result<(), PostError> {
        let pieces = self.lend(pieces);
        // SAFETY: the pieces were lent.
        unsafe { self.qp.post_send(SendRequest::new(id, op.into(), &pieces).with_flags(flags)) }
    }

    /// Posts a signalled request whose pieces are copied inline.
    pub fn post_inline_list(&mut self, id: u64, op: Op, list: &[&[u8]]) -> Result<(), PostError> {
        let piece = |bytes: &&[u8]| Sge::new(bytes.as_ptr(), bytes.len() as u32, LocalKey(0));
        let pieces: Vec<_> = list.iter().map(piece).collect();
        let request = SendRequest::new(id, op.into(), &pieces);
        // SAFETY: inline pieces are only read, and only during the call.
        unsafe { self.qp.post_send(request.with_flags(SendFlags::SIGNALED | SendFlags::INLINE)) }
    }
}

impl From<Op> for SendOperation {
    fn from(op: Op) -> Self {
        match op {
            Op::Send => Self::Send { imm: None },
            Op::SendImm(imm) => Self::Send { imm: Some(imm) },
            Op::Write(to) => Self::Write { to: to.start(), imm: None },
            Op::WriteImm(to, imm) => Self::Write { to: to.start(), imm: Some(imm) },
            Op::Read(from) => Self::Read { from: from.start() },
            Op::FetchAdd(word, add) => Self::FetchAdd { word: word.start(), add },
            Op::CompareSwap(word, expected, new) => {
                Self::CompareSwap { word: word.start(), expected, new }
            }
        }
    }
}

impl End for Raw {
    const COUNTS_ITS_REQUESTS: bool = false;

    fn new(pd: ProtectionDomain, setup: &Setup) -> rdma_verbs::Result<Self> {
        let end = Self::in_reset(&pd, setup)?;
        end.qp.init(&setup.options)?;
        Ok(end)
    }

    fn handle(&self) -> &QueuePairHandle {
        &self.qp
    }

    fn recv(&mut self, id: u64, pieces: &[Region]) -> Result<(), PostError> {
        let pieces = self.lend(pieces);
        // SAFETY: the pieces were lent.
        unsafe { self.qp.post_recv(id, &pieces) }
    }

    fn post_with(
        &mut self,
        id: u64,
        op: Op,
        pieces: &[Region],
        flags: SendFlags,
    ) -> Result<(), PostError> {
        self.post_exactly(id, op, pieces, flags | SendFlags::SIGNALED)
    }

    fn post_inline(&mut self, id: u64, op: Op, bytes: &[u8]) -> Result<(), PostError> {
        self.post_inline_list(id, op, &[bytes])
    }

    fn wait(&mut self, timeout: Duration) -> Option<(u64, Result<Report, Status>)> {
        let deadline = Instant::now() + timeout;
        let mut armed = false;
        let completion = loop {
            if let Some(completion) = self.cq.poll().next() {
                break completion;
            }
            if armed {
                let left = deadline.saturating_duration_since(Instant::now());
                self.channel.wait_event(left).expect("the channel works")?;
            } else {
                self.cq.arm().expect("the queue has a channel");
            }
            armed = !armed;
        };
        assert_eq!(completion.qp_number(), self.qp.number());
        let report = completion.result().map(|success| Report {
            opcode: success.opcode,
            length: success.byte_len as usize,
            imm: success.imm,
        });
        Some((completion.id(), report.map_err(|failure| failure.status)))
    }
}
