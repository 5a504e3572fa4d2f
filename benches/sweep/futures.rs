//! The game on tokio: a task for each of the server's connections, and one for the client.

use crate::game::{Clock, Game};
use crate::side::Side;
use anyhow::Result;
use rdma_verbs::tokio::{CompletionQueue, QueuePair};
use rdma_verbs::{Region, RemoteRegion, Request};
use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use tokio::runtime::Builder;
use tokio::task::JoinSet;

/// Gives the client's messages a second. The server plays until it is killed.
pub fn play(side: Side, game: Game) -> Result<f64> {
    let runtime = ManuallyDrop::new(Builder::new_current_thread().enable_io().build()?);
    runtime.block_on(runtime.spawn(connect_and_play(side, game)))?
}

async fn connect_and_play(side: Side, game: Game) -> Result<f64> {
    // Left open, so that the server sees no failure .
    let (mut side, mut pairs) = (ManuallyDrop::new(side), ManuallyDrop::new(Vec::new()));
    let cq = CompletionQueue::new(side.pd.context().create_cq(side.capacity(game))?)?;
    let builder = side.pd.rc_queue_pair(&cq).send_depth(game.send_depth).recv_depth(1);
    for _ in 0..side.count {
        let qp = cq.queue_pair(builder.build()?)?;
        qp.recv.post_recv(side.sink.clone(), 0).await?;
        side.connect(&qp)?;
        pairs.push(qp);
    }
    side.settle();
    match (side.is_client(), game.is_echo) {
        (true, true) => ask(&pairs, &side.source, &side.sink, Clock::new(game)).await,
        (true, false) => stream(&pairs, &side.source, side.target, game).await,
        (false, _) => {
            let answer = |qp| answer(qp, side.source.clone(), side.sink.clone());
            let mut tasks: JoinSet<_> = pairs.drain(..).map(answer).collect();
            tasks.join_next().await.expect("there is a connection")?
        }
    }
}

async fn ask(pairs: &[QueuePair], source: &Region, sink: &Region, mut clock: Clock) -> Result<f64> {
    for (done, qp) in (1..).zip(pairs.iter().cycle()) {
        qp.send(source.clone()).await?;
        qp.recv().await?;
        qp.recv.post_recv(sink.clone(), 0).await?;
        if let Some(rate) = clock.rate(done) {
            return Ok(rate);
        }
    }
    unreachable!("there is a connection")
}

async fn answer(qp: QueuePair, source: Region, sink: Region) -> Result<f64> {
    loop {
        qp.recv().await?;
        qp.recv.post_recv(sink.clone(), 0).await?;
        qp.send(source.clone()).await?;
    }
}

async fn stream(pairs: &[QueuePair], source: &Region, to: RemoteRegion, game: Game) -> Result<f64> {
    let (mut clock, mut under_way, mut done) = (Clock::new(game), VecDeque::new(), 0);
    for qp in pairs.iter().cycle() {
        under_way.push_back(qp.send.post(Request::write(source.clone(), to)).await?);
        if under_way.len() == game.window
            && let Some(oldest) = under_way.pop_front()
        {
            oldest.await?.result()?;
            done += 1;
        }
        if let Some(rate) = clock.rate(done) {
            return Ok(rate);
        }
    }
    unreachable!("there is a connection")
}
