//! A queue pair of its own, on which the client leads the server through the rounds.
//!
//! Unlike a word over TCP, one sent here costs about one message, so it can stop the clock.

use super::cores::Spinner;
use super::options::WORD;
use super::report::Totals;
use crate::watchdog::Watchdog;
use anyhow::{Context, Result, bail, ensure};
use rdma_verbs::{
    BufferPool, Completion, CompletionQueue, ConnectOptions, ProtectionDomain, QueuePair,
};

/// More than either end sends without an answer.
const RECEIVES: u32 = 4;
const WORDS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// Run a round of this many messages on each queue pair.
    Round(u64),
    /// The sender has reached the next step of the round.
    Step,
    /// This size is done.
    Totals(Totals),
}

impl Message {
    pub fn encode(self) -> [u64; WORDS] {
        match self {
            Self::Round(count) => [0, count, 0, 0, 0],
            Self::Step => [1, 0, 0, 0, 0],
            Self::Totals(Totals { iterations, nanos, p50, p99 }) => {
                [2, iterations, nanos, p50, p99]
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let words: Vec<_> = bytes.as_chunks().0.iter().copied().map(u64::from_be_bytes).collect();
        Ok(match words[..] {
            [0, count, 0, 0, 0] => Self::Round(count),
            [1, 0, 0, 0, 0] => Self::Step,
            [2, iterations, nanos, p50, p99] if iterations > 0 && nanos > 0 => {
                Self::Totals(Totals { iterations, nanos, p50, p99 })
            }
            _ => bail!("the peer sent a stray \"{}\"", bytes.escape_ascii()),
        })
    }
}

pub struct Control {
    pub qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    pool: BufferPool,
}

impl Control {
    pub fn new(pd: &ProtectionDomain, path: &ConnectOptions) -> Result<Self> {
        let (sent, received) = (pd.context().create_cq(1)?, pd.context().create_cq(RECEIVES)?);
        let builder = pd.rc_queue_pair(&sent).recv_cq(&received).options(path.clone());
        let mut qp = builder.send_depth(1).recv_depth(RECEIVES).inline_bytes(0).build()?;
        let mut pool = pd.buffer_pool(RECEIVES as usize + 1, WORDS * WORD)?;
        qp.recv.replenish(&mut pool, 0)?;
        Ok(Self { qp, sent, received, pool })
    }

    pub fn send(&mut self, message: Message, spinner: Spinner) -> Result<()> {
        let mut buffer = self.pool.take()?;
        buffer.extend_from_slice(message.encode().map(u64::to_be_bytes).as_flattened())?;
        self.qp.post_send(buffer, 0)?;
        spin_for(&mut self.sent, spinner)?.result().context("cannot reach the peer")?;
        Ok(())
    }

    /// Sleeps until a message comes, as one-sided work needs nothing of its target.
    pub fn receive(&mut self, watchdog: &Watchdog) -> Result<Message> {
        let completion = watchdog.wait(&mut self.received)?;
        self.take(completion)
    }

    /// Spins until the peer has reached its next step.
    pub fn await_step(&mut self, spinner: Spinner) -> Result<()> {
        let completion = spin_for(&mut self.received, spinner)?;
        expect_step(self.take(completion)?)
    }

    fn take(&mut self, completion: Completion) -> Result<Message> {
        completion.result()?;
        let message = Message::decode(completion.bytes());
        drop(completion);
        self.qp.recv.replenish(&mut self.pool, 0)?;
        message
    }
}

pub fn expect_step(message: Message) -> Result<()> {
    ensure!(message == Message::Step, "the peer sent {message:?} in the middle of a round");
    Ok(())
}

pub fn spin_for(cq: &mut CompletionQueue, mut spinner: Spinner) -> Result<Completion> {
    loop {
        if let Some(completion) = cq.poll().next() {
            return Ok(completion);
        }
        spinner.idle()?;
    }
}
