//! The requests that one end posts in a round, and what the other end must see of them.

use crate::plan::{INLINE_BYTES, Plan, Window, pick};
use fastrand::Rng;
use rdma_verbs::{Features, Opcode, QpType};
use std::ops::Range;

/// Each strand's atomics work on this many words, at the start of the peer's target.
pub const WORDS: usize = 4;

/// Bytes at `offset`, taken from `cut` to the end and then from the start to `cut`. So a scatter
/// list is two pieces that are not in the order of their addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Span {
    pub offset: usize,
    pub length: usize,
    pub cut: usize,
}

impl Span {
    pub fn whole(offset: usize, length: usize) -> Self {
        Self { offset, length, cut: 0 }
    }

    #[inline(always)]
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.length
    }

    #[inline(always)]
    pub fn parts(self) -> [Range<usize>; 2] {
        [self.offset + self.cut..self.offset + self.length, self.offset..self.offset + self.cut]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Op {
    #[default]
    Send,
    Multicast,
    SendInvalidate,
    Write,
    WriteAndNotify,
    /// Of the peer's noise.
    Read,
    /// Of what an earlier write of the round put in the peer's target.
    ReadBack,
    FetchAdd,
    CompareSwap,
    AtomicWrite,
    Flush,
    Bind,
    Invalidate,
}

/// How the local memory is handed over. The raw level has no buffers or segments.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shape {
    #[default]
    Plain,
    Buffer,
    Inline,
    List,
    Segments,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    pub op: Op,
    pub shape: Shape,
    /// The part of the noise that it moves.
    pub payload: Span,
    /// Where a read or an atomic lands.
    pub sink: Span,
    /// The offset in the peer's memory.
    pub remote: usize,
    pub imm: Option<u32>,
    /// What an atomic adds or stores, what it compares with, and what it must find.
    pub operand: u64,
    pub compared: u64,
    pub old: u64,
    pub is_unsignalled: bool,
    pub is_fenced: bool,
    pub is_through_window: bool,
}

impl Request {
    /// The slots of the send queue that it takes.
    #[inline(always)]
    pub fn slots(&self) -> usize {
        1 + usize::from(self.shape == Shape::Segments) + usize::from(self.op == Op::WriteAndNotify)
    }

    pub fn notice(&self) -> Span {
        Span::whole(self.payload.offset, self.payload.length.min(16))
    }

    pub fn opcode(&self) -> Opcode {
        match self.op {
            Op::Send | Op::Multicast | Op::SendInvalidate => Opcode::SEND,
            Op::Write | Op::WriteAndNotify => Opcode::WRITE,
            Op::Read | Op::ReadBack => Opcode::READ,
            Op::FetchAdd => Opcode::FETCH_ADD,
            Op::CompareSwap => Opcode::COMPARE_SWAP,
            Op::AtomicWrite => Opcode::ATOMIC_WRITE,
            Op::Flush => Opcode::FLUSH,
            Op::Bind => Opcode::BIND,
            Op::Invalidate => Opcode::INVALIDATE,
        }
    }

    #[inline(always)]
    pub fn is_write(&self) -> bool {
        matches!(self.op, Op::Write | Op::WriteAndNotify)
    }

    /// Whether it uses up a receive of the peer's.
    #[inline(always)]
    pub fn is_message(&self) -> bool {
        self.imm.is_some()
            || matches!(self.op, Op::Send | Op::Multicast | Op::SendInvalidate | Op::WriteAndNotify)
    }
}

/// Writes the scripts of one end, round after round. Within a round no two requests change the same
/// bytes, so the outcome does not depend on timing.
pub struct Author<'a> {
    plan: &'a Plan,
    side: usize,
    rng: Rng,
    /// The peer's words, once all scripts so far have run.
    pub words: Vec<u64>,
    /// The first free byte of the peer's target, and of the local sinks.
    target: usize,
    sink: usize,
}

impl<'a> Author<'a> {
    pub fn new(plan: &'a Plan, side: usize) -> Self {
        let (rng, words) =
            (Rng::with_seed(!plan.seed ^ side as u64), vec![0; plan.strands * WORDS]);
        Self { plan, side, rng, target: words.len() * 8, sink: 0, words }
    }

    pub fn write(&mut self, strand: usize, script: &mut Vec<Request>) {
        let (plan, peer) = (self.plan, &self.plan.ends[1 - self.side]);
        // An unreliable write may land in any later round, so its place is never used again.
        if strand == 0 && plan.is_reliable() {
            (self.target, self.sink) = (self.words.len() * 8, 0);
        }
        let window = peer.window.filter(|_| strand == 0);
        let share = plan.recv_depth / if peer.shares_receives { plan.strands } else { 1 };
        let mut messages = share * if plan.outruns_receives { 6 } else { 1 }
            - usize::from(window == Some(Window::InvalidatedByPeer));
        let (mut written, mut unsignalled) = (None, 0);
        let may_skip_signals =
            plan.ends[self.side].is_raw && plan.has(Features::ORDERED_COMPLETIONS);
        script.clear();
        let most = if plan.ends[self.side].listens { 2 } else { plan.requests };
        for _ in 0..self.rng.usize(1..=most) {
            let Some(mut request) = self.draw(strand, messages > 0, written) else { continue };
            messages -= usize::from(request.is_message());
            if request.is_write() && request.payload.length > 0 {
                written = Some((request.remote, request.payload));
            }
            let bits = self.rng.u8(..);
            let is_read = request.opcode() == Opcode::READ;
            request.is_fenced = bits & 31 == 0
                && plan.is_reliable()
                && request.shape != Shape::Segments
                && (!is_read || plan.has(Features::FENCED_READS));
            request.is_through_window = window.is_some()
                && bits & 32 == 0
                && matches!(request.op, Op::Write | Op::ReadBack);
            request.is_unsignalled =
                may_skip_signals && bits & 64 == 0 && unsignalled + 1 < plan.send_depth;
            unsignalled = if request.is_unsignalled { unsignalled + 1 } else { 0 };
            script.push(request);
        }
        if !plan.fetches_behind_fences {
            let fetches = |request: &Request| !request.is_write() && !request.is_message();
            let until = script.iter().rposition(fetches).map_or(0, |last| last + 1);
            script[..until].iter_mut().for_each(|request| request.is_fenced = false);
        }
        script.last_mut().into_iter().for_each(|last| last.is_unsignalled = false);
        if window == Some(Window::InvalidatedByPeer) {
            let payload = self.payload(1);
            script.push(Request {
                op: Op::SendInvalidate,
                payload,
                is_fenced: true,
                ..<_>::default()
            });
        }
        // Where a write completes before it lands, a read behind it shows that it has.
        if !plan.has(Features::ORDERED_COMPLETIONS) {
            let sink = Span::whole(plan.area - 1 - strand, 1);
            script.push(Request {
                op: Op::Read,
                payload: Span::whole(0, 1),
                sink,
                ..<_>::default()
            });
        }
    }

    /// A request, unless the one that came up does not fit the device or what is left.
    fn draw(
        &mut self,
        strand: usize,
        may_send: bool,
        written: Option<(usize, Span)>,
    ) -> Option<Request> {
        let plan = self.plan;
        let is_safe = !plan.ends[self.side].is_raw;
        let has_segments = is_safe && plan.is_reliable() && plan.send_depth >= 3;
        let op = match (plan.service, self.rng.u8(..32)) {
            (QpType::UD, 0..8) if plan.multicasts && strand == 0 => Op::Multicast,
            (QpType::UD, _) | (_, 0..10) if may_send => Op::Send,
            (QpType::UD, _) => return None,
            (QpType::UC, _) | (_, 0..18) => Op::Write,
            (_, 18) if may_send && has_segments => Op::WriteAndNotify,
            (_, 19..22) if written.is_some() => Op::ReadBack,
            (_, 26..28) if plan.has(Features::ATOMICS) => Op::FetchAdd,
            (_, 28..30) if plan.has(Features::ATOMICS) => Op::CompareSwap,
            (_, 30) if plan.has(Features::ATOMIC_WRITE) => Op::AtomicWrite,
            (_, 31) if plan.has(Features::FLUSH) && written.is_some() => Op::Flush,
            _ => Op::Read,
        };
        let mut request = Request { op, ..<_>::default() };
        let shape = match self.rng.u8(..8) {
            0 => Shape::List,
            1 if has_segments && op != Op::Send => Shape::Segments,
            2 | 3 if is_safe => Shape::Buffer,
            4 | 5 => Shape::Inline,
            _ => Shape::Plain,
        };
        match op {
            Op::Multicast if !may_send => return None,
            Op::Send | Op::Multicast | Op::Write => {
                request.payload = self.payload(0);
                request.shape = self.shaped(shape, &mut request.payload);
                let may_carry = plan.has(Features::IMMEDIATE_DATA) && shape != Shape::Segments;
                request.imm =
                    (may_carry && may_send && self.rng.u8(..4) == 0).then(|| self.rng.u32(..));
            }
            Op::WriteAndNotify => {
                request.payload = self.payload(2);
                request.shape = self.shaped(Shape::Segments, &mut request.payload);
            }
            Op::Read | Op::ReadBack => {
                // A read of no bytes can end a connection of siw's.
                request.payload =
                    self.payload(usize::from(!plan.has(Features::ORDERED_COMPLETIONS)));
                request.remote = request.payload.offset;
                if op == Op::ReadBack {
                    (request.remote, request.payload) = written?;
                }
                request.sink = self.sink(request.payload.length)?;
                // iWARP reads into one piece.
                let is_possible = shape != Shape::Inline
                    && (shape != Shape::List || plan.has(Features::ORDERED_COMPLETIONS));
                if is_possible {
                    request.shape = self.shaped(shape, &mut request.sink);
                }
            }
            Op::Flush => (request.remote, request.payload) = written?,
            _ => self.atomic(strand, &mut request)?,
        }
        if request.is_write() {
            // The gap shows a write that goes too far.
            let end = self.target + request.payload.length + self.rng.usize(..4);
            request.remote = (end <= plan.area).then_some(self.target)?;
            self.target = end;
        }
        Some(request)
    }

    fn atomic(&mut self, strand: usize, request: &mut Request) -> Option<()> {
        request.sink = self.sink(8)?;
        let index = strand * WORDS + self.rng.usize(..WORDS);
        let (old, operand) = (self.words[index], self.rng.u64(..));
        let compared = pick(&mut self.rng, &[old, old, old ^ 1, old ^ 1 << 63]);
        self.words[index] = match request.op {
            Op::FetchAdd => old.wrapping_add(operand),
            Op::CompareSwap if compared != old => old,
            _ => operand,
        };
        *request = Request { remote: index * 8, operand, compared, old, ..*request };
        Some(())
    }

    /// Lengths of all orders of magnitude, and often those next to a power of two.
    fn payload(&mut self, least: usize) -> Span {
        let longest = self.plan.longest;
        let limit = 1 << self.rng.u32(2..=longest.ilog2() + 1);
        let near = self.rng.u8(..4) == 0;
        let length = if near { limit + self.rng.usize(..3) - 1 } else { self.rng.usize(..limit) };
        let is_long = self.plan.is_heavy && self.rng.bool();
        let length = if is_long { self.rng.usize(longest / 4..=longest) } else { length };
        let length = length.clamp(least, longest);
        Span::whole(self.rng.usize(..=noise_length(self.plan) - length), length)
    }

    fn sink(&mut self, length: usize) -> Option<Span> {
        let sink = Span::whole(self.sink, length);
        let end = sink.range().end.next_multiple_of(8);
        self.sink = (end + 8 <= self.plan.area).then_some(end)?;
        Some(sink)
    }

    fn shaped(&mut self, shape: Shape, span: &mut Span) -> Shape {
        match shape {
            Shape::Inline if span.length > INLINE_BYTES => return Shape::Plain,
            Shape::List | Shape::Segments if span.length < 2 => return Shape::Plain,
            Shape::List | Shape::Segments => span.cut = self.rng.usize(1..span.length),
            _ => {}
        }
        shape
    }
}

/// How much of the noise a session's payloads come from.
pub fn noise_length(plan: &Plan) -> usize {
    plan.longest + (16 << 10)
}
