//! The loop that one would write by hand, on the raw level. It reaps its sends as they come, and
//! reads the channel and arms only when it has nothing else to do.
#![allow(unsafe_code)]

use crate::{DEPTH, Game, Side};
use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use rdma_verbs::raw::{CompletionChannel, CompletionQueue, CqOptions, QueuePair, SendRequest};
use rdma_verbs::{Access, ConnectOptions, Opcode, QueueLimits};
use std::time::{Duration, Instant};

struct Waiter {
    epoll: Epoll,
    channel: CompletionChannel,
    cq: CompletionQueue,
    is_armed: bool,
    has_event: bool,
}

impl Waiter {
    fn until_received(&mut self) -> Result<()> {
        loop {
            for completion in self.cq.poll() {
                if completion.result()?.opcode == Opcode::RECV {
                    return Ok(());
                }
            }
            if std::mem::take(&mut self.has_event) && self.channel.try_event()?.is_some() {
                self.is_armed = false;
            }
            if self.is_armed {
                self.has_event =
                    self.epoll.wait(&mut [EpollEvent::empty()], EpollTimeout::NONE)? > 0;
            } else {
                self.cq.arm()?;
                self.is_armed = true;
            }
        }
    }
}

pub fn play(side: Side, game: Game) -> Result<Duration> {
    let (context, mut options) = (side.context(), CqOptions::default());
    let (pd, channel) = (context.alloc_pd()?, CompletionChannel::create(context)?);
    options.channel = Some(channel.clone());
    let cq = CompletionQueue::create_with(context, 2 * DEPTH, &options)?;
    let (incoming, outgoing) =
        (pd.region(game.size, Access::empty())?, pd.region(game.size, Access::empty())?);
    let limits = QueueLimits { send_depth: DEPTH, recv_depth: DEPTH, ..QueueLimits::default() };
    let mut qp = QueuePair::create_rc(&pd, &cq, &cq, limits)?;
    qp.init(&ConnectOptions::default())?;
    let (incoming, outgoing) = ([incoming.sge()?], [outgoing.sge()?]);
    for _ in 0..DEPTH {
        // SAFETY: the regions outlive the queue pair, and lend no references.
        unsafe { qp.post_recv(0, &incoming) }?;
    }
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(&channel, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    let mut waiter = Waiter { epoll, channel, cq, is_armed: false, has_event: false };

    let ((connection, serves), mut clock) = (side.connect(&qp)?, Instant::now());
    for () in game.trips(&mut clock) {
        if !serves {
            waiter.until_received()?;
        }
        // SAFETY: as above.
        unsafe { qp.post_send(SendRequest::send(0, &outgoing)) }?;
        if serves {
            waiter.until_received()?;
        }
        // SAFETY: as above.
        unsafe { qp.post_recv(0, &incoming) }?;
    }
    let elapsed = clock.elapsed();
    if !serves {
        connection.wait_closed(Duration::from_secs(30))?;
    }
    Ok(elapsed)
}
