//! Many queue pairs on one completion queue. Each sends one message, and receives one.

use std::thread;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    Buffer, BufferPool, CompletionQueue, Context, Error, Features, Inline, Opcode,
    ProtectionDomain, QueuePair, cm,
};
use rdma_verbs_tests::{PATIENCE, address_of};

use super::meter::Meter;

const MESSAGE_BYTES: usize = size_of::<u64>();

/// Where messages land.
#[derive(Clone, Copy, PartialEq)]
pub enum Buffers {
    Pooled,
    /// Each queue pair has a registration of its own, which ends when it closes.
    OneEach,
}

pub struct Crowd {
    pub qps: Vec<QueuePair>,
    /// By queue pair, with [`Buffers::OneEach`].
    own: Vec<Option<Buffer>>,
    buffers: Buffers,
    pool: BufferPool,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

impl Crowd {
    pub fn create(context: &Context, buffers: Buffers, meter: &Meter) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(2 * meter.count as u32)?);
        let (pool, builder) = (pd.buffer_pool(2, MESSAGE_BYTES)?, pd.rc_queue_pair(&cq).depth(1));
        let buffer = || (buffers == Buffers::OneEach).then(|| pd.buffer(MESSAGE_BYTES)).transpose();
        let (qps, own) = meter.phase("create", || {
            (0..meter.count).map(|_| Ok((builder.build()?, buffer()?))).collect()
        })?;
        Ok(Self { qps, own, buffers, pool, cq, pd })
    }

    /// Posts the receive of the queue pair at `index`.
    pub fn listen(&mut self, index: usize) -> Result<()> {
        let buffer = self.own[index].take().map_or_else(|| self.pool.take(), Ok)?;
        Ok(self.qps[index].post_recv(buffer, index as u64).map_err(Error::from)?)
    }

    /// Sends the peer its own index.
    pub fn send(&mut self, index: usize, peer: usize) -> Result<()> {
        let message = (peer as u64).to_ne_bytes();
        Ok(self.qps[index].post_send(Inline(&message), 0).map_err(Error::from)?)
    }

    /// Waits for `count` completions, and checks each message.
    pub fn complete(&mut self, count: usize) -> Result<()> {
        for _ in 0..count {
            let completion = self.cq.wait_one(PATIENCE)?;
            completion.result().map_err(Error::from)?;
            let index = completion.tag();
            if completion.opcode() == Opcode::RECV {
                ensure!(completion.bytes() == index.to_ne_bytes(), "a message has gone astray");
                let kept = completion.into_buffer().filter(|_| self.buffers == Buffers::OneEach);
                self.own[index as usize] = kept;
            }
        }
        Ok(())
    }

    pub fn close(self, meter: &Meter) -> Result<()> {
        meter.phase("close", || {
            self.qps.into_iter().zip(self.own).for_each(drop);
            Ok(())
        })
    }

    /// Connects each even queue pair to the next.
    fn connect_pairs(&self) -> Result<()> {
        let (context, pairs) = (self.pd.context(), self.qps.as_chunks::<2>().0);
        if context.capabilities().features.contains(Features::ENDPOINT_CONNECT) {
            return pairs.iter().try_for_each(|[a, b]| {
                a.connect(&b.endpoint()?)?;
                Ok(b.connect(&a.endpoint()?)?)
            });
        }
        let listener = cm::Listener::bind((address_of(context.device())?, 0))?;
        let servers: Vec<_> = pairs.iter().map(|[_, server]| server.handle()).collect();
        thread::scope(|scope| {
            let accept = |qp| listener.next(PATIENCE)?.accept(qp, &[])?.wait_established(PATIENCE);
            let serving = scope.spawn({
                let servers = &servers;
                move || servers.iter().try_for_each(accept)
            });
            for [client, _] in pairs {
                cm::resolve(listener.local_addr())?.connect(client, &[]).map_err(Error::from)?;
            }
            serving.join().expect("it does not panic").context("the server has failed")
        })
    }
}

pub fn in_pairs(context: &Context, buffers: Buffers, meter: &Meter) -> Result<()> {
    let mut crowd = Crowd::create(context, buffers, meter)?;
    meter.phase("connect", || {
        crowd.connect_pairs()?;
        (0..meter.count).step_by(2).try_for_each(|even| {
            let odd = even + 1;
            crowd.listen(even).and_then(|()| crowd.listen(odd))?;
            crowd.send(even, odd).and_then(|()| crowd.send(odd, even))?;
            crowd.complete(4)
        })
    })?;
    crowd.close(meter)
}
