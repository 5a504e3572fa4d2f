//! The raw level, on library memory.
#![allow(unsafe_code)]

use crate::game::Game;
use crate::polling::{Interface, RECEIVE};
use crate::side::Side;
use anyhow::Result;
use rdma_verbs::raw::{CompletionQueue, QueuePair, RemoteAddress, SendRequest, Sge};
use rdma_verbs::{ConnectOptions, QueueLimits, Region};

pub struct Queues {
    cq: CompletionQueue,
    pairs: Vec<QueuePair>,
    source: [Sge; 1],
    sink: [Sge; 1],
    target: RemoteAddress,
    /// It keeps both ranges until the queue pairs have closed, and lends no references.
    _memory: Region,
}

impl Interface for Queues {
    fn connect(side: &mut Side, game: Game) -> Result<Self> {
        let cq = CompletionQueue::create(side.pd.context(), side.capacity(game))?;
        let limits =
            QueueLimits { send_depth: game.send_depth, recv_depth: 1, ..QueueLimits::default() };
        let (mut pairs, source, sink) = (Vec::new(), [side.source.sge()?], [side.sink.sge()?]);
        for index in 0..side.count as u64 {
            let mut qp = QueuePair::create_rc(&side.pd, &cq, &cq, limits)?;
            qp.init(&ConnectOptions::default())?;
            // SAFETY: see `_memory`.
            unsafe { qp.post_recv(RECEIVE | index, &sink) }?;
            side.connect(&qp)?;
            pairs.push(qp);
        }
        Ok(Self {
            cq,
            pairs,
            source,
            sink,
            target: side.target.start(),
            _memory: side.source.clone(),
        })
    }

    #[inline]
    fn send(&mut self, index: usize) -> Result<()> {
        let request = SendRequest::send(index as u64, &self.source);
        // SAFETY: see `_memory`.
        Ok(unsafe { self.pairs[index].post_send(request) }?)
    }

    #[inline]
    fn write(&mut self, index: usize) -> Result<()> {
        let request = SendRequest::write(index as u64, &self.source, self.target);
        // SAFETY: see `_memory`.
        Ok(unsafe { self.pairs[index].post_send(request) }?)
    }

    #[inline]
    fn poll(&mut self, mut seen: impl FnMut(u64)) -> Result<()> {
        for completion in self.cq.poll() {
            completion.result()?;
            let tag = completion.id();
            if let Some(index) = tag.checked_sub(RECEIVE) {
                // SAFETY: see `_memory`.
                unsafe { self.pairs[index as usize].post_recv(tag, &self.sink) }?;
            }
            seen(tag);
        }
        Ok(())
    }
}
