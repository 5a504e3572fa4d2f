//! The same game as the documentation writes it.

use crate::{DEPTH, Game, Side};
use anyhow::Result;
use rdma_verbs::tokio::{BufferPool, CompletionQueue};
use std::time::{Duration, Instant};
use tokio::runtime::Builder;

pub fn on_one_thread(side: Side, game: Game) -> Result<Duration> {
    let runtime = Builder::new_current_thread().enable_io().build()?;
    runtime.block_on(runtime.spawn(play(side, game)))?
}

pub fn on_a_worker(side: Side, game: Game) -> Result<Duration> {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_io().build()?;
    runtime.block_on(runtime.spawn(play(side, game)))?
}

async fn play(side: Side, game: Game) -> Result<Duration> {
    let pd = side.context().alloc_pd()?;
    let cq = CompletionQueue::new(side.context().create_cq(2 * DEPTH)?)?;
    let qp = cq.queue_pair(pd.rc_queue_pair(&cq).depth(DEPTH).build()?)?;
    // The other style receives into one place, and the cache should not tell the two apart.
    let incoming = pd.region(game.size, rdma_verbs::Access::empty())?;
    for _ in 1..DEPTH {
        qp.recv.post_recv(incoming.clone(), 0).await?;
    }
    let pool = BufferPool::from(pd.buffer_pool(1, game.size)?);

    let ((connection, serves), mut clock) = (side.connect(&qp)?, Instant::now());
    for () in game.trips(&mut clock) {
        // Not at the end of a trip, as after the last one the peer may have left.
        qp.recv.post_recv(incoming.clone(), 0).await?;
        if !serves {
            qp.recv().await?;
        }
        let mut message = pool.take().await;
        message.set_len(game.size)?;
        qp.send(message).await?;
        if serves {
            qp.recv().await?;
        }
    }
    let elapsed = clock.elapsed();
    if !serves {
        connection.wait_closed(Duration::from_secs(30))?;
    }
    Ok(elapsed)
}
