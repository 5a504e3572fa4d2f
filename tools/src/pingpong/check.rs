//! `-c`: what each message must hold.
//!
//! A lane's messages are numbered from 0 in the order that they travel, and each of ours has its own
//! bytes. A C tool sends from the buffer that it receives into, so it echoes them. All lanes of
//! `ibv_srq_pingpong` share that buffer, so there every message repeats the first.

use super::options::Transport;
use super::plan::Plan;
use crate::link::Role;
use crate::pattern::generate;
use anyhow::{Context, Result, bail};
use nix::unistd::{SysconfVar, sysconf};
use rdma_verbs::Region;

/// What the C tools fill their buffers with, except that `ibv_srq_pingpong` leaves zeros.
const C_FILLER: u8 = 0x7b;

/// The program at the other end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Verbs,
    C,
}

pub struct Checker {
    pattern: Pattern,
    /// The number of each lane's next message, in either direction.
    messages: Vec<u64>,
    expected: Vec<u8>,
    received: Vec<u8>,
}

impl Checker {
    pub fn new(peer: Peer, role: Role, plan: &Plan) -> Result<Self> {
        let page_size = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
        Ok(Self {
            pattern: Pattern {
                peer,
                role,
                transport: plan.transport,
                page_size: page_size as usize,
            },
            messages: vec![0; plan.lanes as usize],
            expected: vec![0; plan.size],
            received: vec![0; plan.size],
        })
    }

    /// Writes a lane's next message.
    pub fn fill(&mut self, lane: usize, bytes: &mut [u8]) {
        self.pattern.write(lane, Some(self.messages[lane]), bytes);
        self.messages[lane] += 1;
    }

    /// Checks a lane's next message.
    pub fn verify(&mut self, lane: usize, region: &Region) -> Result<()> {
        let Self { pattern, messages, expected, received } = self;
        let message = messages[lane];
        let origin = match pattern.peer {
            Peer::Verbs => Some(message),
            Peer::C => message.checked_sub(1),
        };
        pattern.write(lane, origin, expected);
        region.read(0, received)?;
        if received != expected {
            let at = received.iter().zip(&*expected).take_while(|(a, b)| a == b).count();
            let mut text = format!("invalid data in round trip {}", message / 2 + 1);
            if messages.len() > 1 {
                text += &format!(" of queue pair {lane}");
            }
            text += &format!(": byte {at} is {:#04x}, not {:#04x}", received[at], expected[at]);
            if origin.is_none() && received[at] == C_FILLER {
                text += &format!("; an {} client needs -c too", pattern.transport.twin());
            }
            bail!(text);
        }
        messages[lane] += 1;
        Ok(())
    }
}

struct Pattern {
    peer: Peer,
    role: Role,
    transport: Transport,
    page_size: usize,
}

impl Pattern {
    /// Writes our message of this number, or else the one that a C client opens with.
    fn write(&self, lane: usize, number: Option<u64>, bytes: &mut [u8]) {
        let repeats = (self.peer, self.transport) == (Peer::C, Transport::Srq);
        match number {
            _ if repeats && self.role == Role::Server => bytes.fill(0),
            _ if repeats => generate(0, bytes),
            Some(number) => generate(number ^ (lane as u64) << 56, bytes),
            None => bytes.fill(C_FILLER),
        }
        // This is all that a C server's -c looks at.
        if self.peer == Peer::C {
            bytes.iter_mut().step_by(self.page_size).for_each(|byte| *byte = 0);
        }
    }
}
