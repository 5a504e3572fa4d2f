//! What the client and the server share: a queue pair, and the one message that they exchange.

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::{
    BufferPool, Completion, CompletionQueue, Context, Inline, QueuePair, RemoteKey, RemoteRegion,
};
use std::time::Duration;

/// A peer that is silent for this long has gone. Neither end ever pauses.
const PATIENCE: Duration = Duration::from_secs(30);
/// An address (8 bytes), a key (4) and a length (4), all big-endian. The server's are zeros.
pub const MESSAGE_BYTES: usize = 16;
/// One is spare, as the next message can come before the last has been seen.
const RECEIVES: usize = 2;
const RECEIVE: u64 = 0;
pub const REQUEST: u64 = 1;

pub type Message = [u8; MESSAGE_BYTES];

pub fn encode(region: RemoteRegion) -> Result<Message> {
    let (start, length) = (region.start(), u32::try_from(region.len())?);
    let fields = u128::from(start.address) << 64 | u128::from(start.key.0) << 32;
    Ok((fields | u128::from(length)).to_be_bytes())
}

pub fn decode(message: Message) -> Result<RemoteRegion> {
    let fields = u128::from_be_bytes(message);
    let (address, key, length) = ((fields >> 64) as u64, (fields >> 32) as u32, fields as u32);
    RemoteRegion::new(address, length.into(), RemoteKey(key)).context("the client's offer is bad")
}

pub struct End {
    pub qp: QueuePair,
    cq: CompletionQueue,
    pool: BufferPool,
    /// It came while a request was awaited.
    early: Option<Message>,
}

impl End {
    pub fn new(context: &Context) -> Result<Self> {
        let (pd, cq) = (context.alloc_pd()?, context.create_cq(8)?);
        let qp = pd.rc_queue_pair(&cq).depth(4).inline_bytes(MESSAGE_BYTES as u32).build()?;
        let pool = pd.buffer_pool(RECEIVES, MESSAGE_BYTES)?;
        let mut end = Self { qp, cq, pool, early: None };
        (0..RECEIVES).try_for_each(|_| end.post_receive())?;
        Ok(end)
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        self.qp.post_send(Inline(message), REQUEST).map_err(|refusal| refusal.error)?;
        self.finish_request().map(drop)
    }

    pub fn receive(&mut self) -> Result<Message> {
        loop {
            match self.early.take() {
                Some(message) => return Ok(message),
                None => _ = self.step()?,
            }
        }
    }

    /// Waits for the one request that is outstanding.
    pub fn finish_request(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.step()? {
                return Ok(completion);
            }
        }
    }

    /// Gives a request's completion, or keeps a message.
    fn step(&mut self) -> Result<Option<Completion>> {
        let completion = self.cq.wait(PATIENCE)?.next();
        let completion =
            completion.with_context(|| format!("the peer is silent for {PATIENCE:?}"))?;
        let length = completion.result()?;
        if completion.tag() == REQUEST {
            return Ok(Some(completion));
        }
        let message = Message::try_from(completion.bytes())
            .with_context(|| format!("the peer sent {length} bytes, and so is no rping"))?;
        ensure!(self.early.replace(message).is_none(), "the peer sent a message out of turn");
        drop(completion);
        // A failure here follows from one that the next completion reports.
        let _ = self.post_receive();
        Ok(None)
    }

    fn post_receive(&mut self) -> Result<()> {
        Ok(self.qp.post_recv(self.pool.take()?, RECEIVE)?)
    }
}
