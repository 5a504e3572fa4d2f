//! The safe level. Handles that come back in completions are posted again.

use crate::game::Game;
use crate::polling::{Interface, RECEIVE};
use crate::side::Side;
use anyhow::{Context, Result};
use rdma_verbs::{CompletionQueue, QueuePair, Region, RemoteRegion};

pub struct Queues {
    cq: CompletionQueue,
    pairs: Vec<QueuePair>,
    source: Region,
    spare: Vec<Region>,
    target: RemoteRegion,
}

impl Queues {
    #[inline]
    fn source(&mut self) -> Region {
        self.spare.pop().unwrap_or_else(|| self.source.clone())
    }
}

impl Interface for Queues {
    fn connect(side: &mut Side, game: Game) -> Result<Self> {
        let cq = side.pd.context().create_cq(side.capacity(game))?;
        let builder = side.pd.rc_queue_pair(&cq).send_depth(game.send_depth).recv_depth(1);
        let mut pairs = Vec::new();
        for index in 0..side.count as u64 {
            let mut qp = builder.build()?;
            qp.post_recv(side.sink.clone(), RECEIVE | index)?;
            side.connect(&qp)?;
            pairs.push(qp);
        }
        Ok(Self { cq, pairs, source: side.source.clone(), spare: Vec::new(), target: side.target })
    }

    #[inline]
    fn send(&mut self, index: usize) -> Result<()> {
        let source = self.source();
        Ok(self.pairs[index].post_send(source, index as u64)?)
    }

    #[inline]
    fn write(&mut self, index: usize) -> Result<()> {
        let source = self.source();
        Ok(self.pairs[index].post_write(source, self.target, index as u64)?)
    }

    #[inline]
    fn poll(&mut self, mut seen: impl FnMut(u64)) -> Result<()> {
        for completion in self.cq.poll() {
            completion.result()?;
            let tag = completion.tag();
            let memory = completion.into_region().context("it was posted as a region")?;
            match tag.checked_sub(RECEIVE) {
                Some(index) => self.pairs[index as usize].post_recv(memory, tag)?,
                None => self.spare.push(memory),
            }
            seen(tag);
        }
        Ok(())
    }
}
