#![allow(unsafe_code)]

use super::{Done, Level, Post, Success};
use crate::memory::Memory;
use crate::plan::Plan;
use crate::script::{Op, Request, Shape, Span};
use anyhow::Context;
use rdma_verbs::raw::{
    CompletionChannel, CompletionQueue, CqOptions, FlushExtent, HEADER_LEN, QpOptions, QueuePair,
    SendFlags, SendOperation, SendRequest, Sge, SharedRecvQueue,
};
use rdma_verbs::{
    Access, ConnectOptions, Opcode, Placement, ProtectionDomain, QpAttributes, QpState, QpType,
    QueuePairHandle,
};
use rdma_verbs_tests::Result;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

pub struct Raw {
    qps: Vec<QueuePair>,
    numbers: Vec<u32>,
    srq: Option<SharedRecvQueue>,
    cq: CompletionQueue,
    channel: CompletionChannel,
    options: ConnectOptions,
    is_datagram: bool,
    staged: Vec<(SendOperation, SendFlags, [Sge; 2], usize)>,
}

#[inline(always)]
fn piece(whole: Sge, range: Range<usize>) -> Sge {
    Sge { address: whole.address + range.start as u64, length: range.len() as u32, ..whole }
}

/// The pieces of `span`, and how many of them count.
#[inline(always)]
fn pieces(whole: Sge, span: Span) -> ([Sge; 2], usize) {
    let [first, second] = span.parts();
    let count = usize::from(span.length > 0) + usize::from(span.cut > 0);
    ([piece(whole, first), piece(whole, second)], count)
}

impl Raw {
    pub fn new(pd: &ProtectionDomain, plan: &Plan, side: usize) -> Result<Self> {
        let (channel, limits) = (CompletionChannel::create(pd.context())?, plan.limits());
        let mut cq_options = CqOptions::default();
        cq_options.channel = Some(channel.clone());
        let cq = CompletionQueue::create_with(pd.context(), plan.completions(), &cq_options)?;
        let srq = || SharedRecvQueue::create(pd, limits.recv_depth, limits.recv_pieces);
        let srq = plan.ends[side].shares_receives.then(srq).transpose()?;
        let (mut kind, options) = (QpOptions::new(plan.service, limits), plan.options());
        kind.srq = srq.as_ref().map(SharedRecvQueue::handle);
        let mut qps = Vec::new();
        for _ in 0..plan.strands {
            qps.push_mut(QueuePair::create(pd, &cq, &cq, &kind)?).init(&options)?;
        }
        let numbers = qps.iter().map(|qp| qp.number()).collect();
        let is_datagram = plan.service == QpType::UD;
        Ok(Self { qps, numbers, srq, cq, channel, options, is_datagram, staged: Vec::new() })
    }

    fn operation(
        &self,
        post: &Post<'_>,
        request: &Request,
        memory: &Memory,
    ) -> Result<SendOperation> {
        let Request { imm, operand, .. } = *request;
        let at = || post.peer.range(request).map(|range| range.start());
        Ok(match request.op {
            _ if self.is_datagram => SendOperation::SendTo {
                to: post.peer.destination(post.strand, request).target(),
                imm,
            },
            Op::Send => SendOperation::Send { imm },
            Op::SendInvalidate => SendOperation::SendInvalidate { key: post.peer.window() },
            Op::Write => SendOperation::Write { to: at()?, imm },
            Op::Read | Op::ReadBack => SendOperation::Read { from: at()? },
            Op::FetchAdd => SendOperation::FetchAdd { word: at()?, add: operand },
            Op::CompareSwap => {
                SendOperation::CompareSwap { word: at()?, expected: request.compared, new: operand }
            }
            Op::AtomicWrite => SendOperation::AtomicWrite { word: at()?, value: operand },
            Op::Flush => {
                let extent = FlushExtent::Bytes(request.payload.length as u32);
                SendOperation::Flush { at: at()?, extent, placement: Placement::Global }
            }
            Op::Invalidate => SendOperation::Invalidate {
                key: memory.window.as_ref().context("no window")?.key(),
            },
            Op::Multicast | Op::WriteAndNotify | Op::Bind => unreachable!("{request:?}"),
        })
    }
}

impl Level for Raw {
    fn handle(&self, strand: usize) -> &QueuePairHandle {
        &self.qps[strand]
    }

    fn post(&mut self, post: Post<'_>, memory: &mut Memory) -> Result<()> {
        if let ([Request { op: Op::Bind, .. }], Some(window), Some(grant)) =
            (post.requests, &mut memory.window, &memory.grant)
        {
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            // SAFETY: the grant is on a region, which lends no references.
            unsafe {
                self.qps[post.strand].send.post_bind(post.first_id, window, grant, .., access)
            }?;
            return Ok(());
        }
        let (noise, local) = (memory.noise.sge()?, memory.local.sge()?);
        self.staged.clear();
        for request in post.requests {
            let (pieces, count) = match request.opcode() {
                Opcode::SEND | Opcode::WRITE => pieces(noise, request.payload),
                Opcode::READ | Opcode::FETCH_ADD | Opcode::COMPARE_SWAP => {
                    pieces(local, request.sink)
                }
                _ => pieces(local, Span::default()),
            };
            let mut flags = SendFlags::empty();
            flags.set(SendFlags::SIGNALED, !request.is_unsignalled);
            flags.set(SendFlags::FENCE, request.is_fenced);
            flags.set(SendFlags::INLINE, request.shape == Shape::Inline);
            self.staged.push((self.operation(&post, request, memory)?, flags, pieces, count));
        }
        let mut requests = (post.first_id..).zip(&self.staged).map(|(id, staged)| {
            SendRequest::new(id, staged.0, &staged.2[..staged.3]).with_flags(staged.1)
        });
        let queue = &mut self.qps[post.strand].send;
        // SAFETY: the noise never changes, the sinks are in a region, and the session keeps both and
        // the destinations until it has closed the queue pairs.
        unsafe {
            match post.requests.len() {
                1 => queue.post(requests.next().expect("there is one"))?,
                _ => queue.post_batch(requests)?,
            }
        }
        Ok(())
    }

    fn post_recv(
        &mut self,
        queue: usize,
        id: u64,
        sink: (Span, Shape),
        memory: &Memory,
    ) -> Result<()> {
        let local = memory.local.sge()?;
        let ([first, second], count) = pieces(local, sink.0);
        let header = piece(local, memory.local.len() - HEADER_LEN..memory.local.len());
        let pieces = &[header, first, second][usize::from(!self.is_datagram)..=count];
        // SAFETY: as for the sinks of reads.
        unsafe {
            match &mut self.srq {
                Some(srq) => srq.post(id, pieces)?,
                None => self.qps[queue].post_recv(id, pieces)?,
            }
        }
        Ok(())
    }

    fn poll(&mut self, into: &mut Vec<Done>) {
        for completion in self.cq.poll() {
            let outcome = completion.result().map_err(|failure| failure.status).map(|success| {
                let has_header = self.is_datagram && success.opcode == Opcode::RECV;
                let length =
                    (success.byte_len as usize).wrapping_sub(HEADER_LEN * usize::from(has_header));
                let (opcode, imm, invalidated) = (success.opcode, success.imm, success.invalidated);
                Success { opcode, length, imm, invalidated }
            });
            let strand = self.numbers.iter().position(|&number| number == completion.qp_number());
            into.push(Done { id: completion.id(), strand, outcome, buffer: None });
        }
    }

    fn arm(&mut self, into: &mut Vec<Done>) -> Result<BorrowedFd<'_>> {
        while self.channel.try_event()?.is_some() {}
        self.cq.arm()?;
        self.poll(into);
        Ok(self.channel.as_fd())
    }

    fn resize_cq(&mut self, capacity: u32) -> Result<()> {
        Ok(self.cq.resize(capacity)?)
    }

    fn resize_srq(&mut self, depth: u32) -> Result<bool> {
        Ok(self.srq.as_mut().map(|srq| srq.resize(depth)).transpose()?.is_some())
    }

    fn set_srq_limit(&mut self, limit: u32) -> Result<bool> {
        Ok(self.srq.as_ref().map(|srq| srq.set_limit(limit)).transpose()?.is_some())
    }

    fn reset(&mut self) -> Result<()> {
        let attributes = QpAttributes { state: Some(QpState::RESET), ..QpAttributes::default() };
        for qp in &self.qps {
            qp.modify(&attributes)?;
            qp.init(&self.options)?;
        }
        Ok(())
    }

    fn close(&mut self) {
        self.qps.clear();
        self.srq = None;
    }

    fn check_idle(&mut self) -> Result<()> {
        Ok(())
    }
}
