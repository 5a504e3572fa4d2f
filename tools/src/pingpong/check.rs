//! `-c`: what each message must hold.
//!
//! Messages are numbered from 0 in the order that they travel, and each of ours has its own bytes.
//! `ibv_rc_pingpong` sends from the buffer that it receives into, so it echoes them.

use crate::pattern::generate;
use anyhow::{Context, Result, bail};
use nix::unistd::{SysconfVar, sysconf};
use rdma_verbs::Region;

/// What `ibv_rc_pingpong` fills its buffer with.
const C_FILLER: u8 = 0x7b;

/// The program at the other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Verbs,
    C,
}

pub struct Checker {
    pattern: Pattern,
    /// The number of the next message, in either direction.
    message: u64,
    expected: Vec<u8>,
    received: Vec<u8>,
}

impl Checker {
    pub fn new(peer: Peer, size: usize) -> Result<Self> {
        let page_size = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
        let pattern = Pattern { peer, page_size: page_size as usize };
        Ok(Self { pattern, message: 0, expected: vec![0; size], received: vec![0; size] })
    }

    /// Writes the next message.
    pub fn fill(&mut self, bytes: &mut [u8]) {
        self.pattern.write(Some(self.message), bytes);
        self.message += 1;
    }

    /// Checks the next message.
    pub fn verify(&mut self, region: &Region) -> Result<()> {
        let Self { pattern, message, expected, received } = self;
        let origin = match pattern.peer {
            Peer::Verbs => Some(*message),
            Peer::C => message.checked_sub(1),
        };
        pattern.write(origin, expected);
        region.read(0, received)?;
        if received != expected {
            let at = received.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
            let unmarked = origin.is_none() && received[at] == C_FILLER;
            bail!(
                "invalid data in round trip {}: byte {at} is {:#04x}, not {:#04x}{}",
                *message / 2 + 1,
                received[at],
                expected[at],
                if unmarked { "; an ibv_rc_pingpong client needs -c too" } else { "" }
            );
        }
        *message += 1;
        Ok(())
    }
}

struct Pattern {
    peer: Peer,
    page_size: usize,
}

impl Pattern {
    /// Writes our message of this number, or else the one that a C client opens with.
    fn write(&self, number: Option<u64>, bytes: &mut [u8]) {
        match number {
            Some(number) => generate(number, bytes),
            None => bytes.fill(C_FILLER),
        }
        // This is all that a C server's -c looks at.
        if self.peer == Peer::C {
            bytes.iter_mut().step_by(self.page_size).for_each(|byte| *byte = 0);
        }
    }
}
