//! The tokio interface.

use rdma_verbs::testing::{Limits, Network};
use rdma_verbs::tokio::{BufferPool, CompletionQueue, Events, QueuePair};
use rdma_verbs::{
    Access, Device, ErrorKind, EventKind, Features, Inline, Opcode, ProtectionDomain, Provider,
    Request, Segment, Status, Subject,
};
use rdma_verbs_tests::*;
use std::future::poll_fn;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Poll;
use std::time::Duration;
use tokio::runtime::Builder;
use tokio::task::{JoinSet, yield_now};
use tokio::time::{sleep, timeout};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        many_tasks_share_little_room_and_few_buffers,
        dropping_at_every_await_point_loses_nothing,
        no_wake_up_is_lost_between_two_runtimes,
        idle_tasks_sleep,
        a_supplied_queue_waits_for_its_pool.needs(Features::SHARED_RECV_QUEUES),
        thousands_of_segments_and_one_notice,
        closing_and_failing_end_every_wait,
        other_queues_complete_by_tag,
        a_runtime_that_ends_is_an_error,
        events_and_a_silent_peer.only(Provider::Shm),
    );
}

struct Rig {
    pd: ProtectionDomain,
    cq: CompletionQueue,
}

impl Rig {
    fn new(device: &Device) -> Result<Self> {
        let context = device.open()?;
        Ok(Self { pd: context.alloc_pd()?, cq: CompletionQueue::new(context.create_cq(2048)?)? })
    }

    fn pair(&self, send_depth: u32, recv_depth: u32) -> Result<(QueuePair, QueuePair)> {
        let builder = self.pd.rc_queue_pair(&self.cq).send_depth(send_depth).recv_depth(recv_depth);
        let (a, b) = (builder.build()?, builder.build()?);
        connect(&a, &b)?;
        Ok((self.cq.queue_pair(a)?, self.cq.queue_pair(b)?))
    }

    fn pool(&self, count: usize) -> Result<BufferPool> {
        Ok(self.pd.buffer_pool(count, 64)?.into())
    }
}

/// A lost wake-up shows as a timeout, which is kept from polling the case once more.
fn run_on(builder: &mut Builder, case: impl Future<Output = Result<()>>) -> Result<()> {
    builder.enable_all().build()?.block_on(async {
        tokio::select! {
            biased;
            () = sleep(PATIENCE * 4) => anyhow::bail!("a task was never woken"),
            outcome = case => outcome,
        }
    })
}

fn run(case: impl Future<Output = Result<()>>) -> Result<()> {
    run_on(&mut Builder::new_current_thread(), case)
}

/// Checks that each of `count` buffers comes back, and no more.
async fn assert_all_return(pool: &BufferPool, count: usize) {
    let mut buffers = Vec::new();
    for _ in 0..count {
        buffers.push(pool.take().await);
    }
    assert!(pool.try_take().is_none());
}

/// Polls `future` at most `polls` times, and then drops it.
async fn poll_at_most<F: Future>(polls: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    for _ in 0..polls {
        if let Poll::Ready(output) = poll_fn(|cx| Poll::Ready(future.as_mut().poll(cx))).await {
            return Some(output);
        }
        yield_now().await;
    }
    None
}

fn many_tasks_share_little_room_and_few_buffers(device: &Device) -> Result<()> {
    run_on(Builder::new_multi_thread().worker_threads(3), async {
        let rig = Rig::new(device)?;
        let (pool, mut tasks) = (rig.pool(5)?, JoinSet::new());
        let pairs = [rig.pair(2, 0)?, rig.pair(2, 0)?, rig.pair(1, 0)?];
        let target = rig.pd.region(24 * 64, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        for task in 0..24 {
            let (qp, pool) = (pairs[task as usize % 3].0.clone(), pool.clone());
            let place = target.remote()?.slice(task * 64..(task + 1) * 64)?;
            tasks.spawn(async move {
                for round in 0..10 {
                    let (bytes, mut buffer) = (pattern(task * 100 + round, 64), pool.take().await);
                    buffer.extend_from_slice(&bytes)?;
                    drop(qp.write(buffer, place).await?);
                    assert_bytes(qp.read(pool.take().await, place).await?.bytes(), &bytes);
                }
                anyhow::Ok(())
            });
        }
        tasks.join_all().await.into_iter().collect::<Result<()>>()?;
        assert_all_return(&pool, 5).await;
        Ok(())
    })
}

fn dropping_at_every_await_point_loses_nothing(device: &Device) -> Result<()> {
    const ROUNDS: u8 = 150;
    run(async {
        let rig = Rig::new(device)?;
        let (a, b) = rig.pair(2, 200)?;
        let (outgoing, incoming) = (rig.pool(3)?, rig.pool(200)?);
        b.recv.supply(&incoming)?;
        let mut abandoned = rig.cq.abandoned();
        let mut random = fastrand::Rng::with_seed(7);
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        let mut stopped_at = [0; 3];
        for round in 0..ROUNDS {
            let mut stage = 0;
            let send = async {
                let mut buffer = outgoing.take().await;
                buffer.extend_from_slice(&[round])?;
                stage = 1;
                yield_now().await;
                let operation = a.post(Request::send(buffer)).await?;
                stage = 2;
                yield_now().await;
                anyhow::Ok(operation.await?)
            };
            match poll_at_most(random.usize(1..5), send).await {
                Some(completion) => sent.push(completion?.bytes()[0]),
                None => stopped_at[stage] += 1,
            }
            if let Some(message) = poll_at_most(random.usize(1..3), b.recv()).await {
                received.push(message?.bytes()[0]);
            }
            // However slow the device is, earlier sends are done after this.
            if round % 10 == 9 {
                a.probe(PATIENCE).await?;
            }
            // Left unread for a while, these hold the buffers, so that the pool runs dry too.
            while stage == 0
                && let Ok(completion) = abandoned.try_recv()
            {
                sent.push(completion.bytes()[0]);
            }
        }
        assert!(stopped_at.iter().all(|count| *count > 0), "{stopped_at:?}");
        let posted = usize::from(ROUNDS) - stopped_at[0] - stopped_at[1];
        while sent.len() < posted {
            sent.push(abandoned.recv().await.expect("the queue lives").bytes()[0]);
        }
        while received.len() < posted {
            received.push(b.recv().await?.bytes()[0]);
        }
        sent.sort_unstable();
        assert_eq!(received, sent);
        assert!(timeout(QUIET, b.recv()).await.is_err() && abandoned.is_empty());

        // With nobody to take the completions, the buffers come back by themselves.
        drop(abandoned);
        drop(a.post(Request::send(outgoing.take().await)).await?);
        assert_all_return(&outgoing, 3).await;
        drop((a, b));
        assert_all_return(&incoming, 200).await;
        Ok(())
    })
}

fn no_wake_up_is_lost_between_two_runtimes(device: &Device) -> Result<()> {
    const ROUNDS: u32 = 300;
    let context = device.open()?;
    let pd = context.alloc_pd()?;
    let (cq_a, cq_b) = (context.create_cq(16)?, context.create_cq(16)?);
    let (a, b) =
        (pd.rc_queue_pair(&cq_a).depth(4).build()?, pd.rc_queue_pair(&cq_b).depth(4).build()?);
    connect(&a, &b)?;
    let play = |cq, mut qp: rdma_verbs::QueuePair, starts: bool| {
        let mut pool = pd.buffer_pool(8, 4)?;
        qp.recv.replenish(&mut pool, 0)?;
        anyhow::Ok(move || {
            run(async {
                let qp = CompletionQueue::new(cq)?.queue_pair(qp)?;
                qp.recv.supply(&pool.into())?;
                for round in (0..ROUNDS).map(u32::to_be_bytes) {
                    if starts {
                        qp.send(Inline(&round)).await?;
                    }
                    assert_eq!(qp.recv().await?.bytes(), round);
                    if !starts {
                        qp.send(Inline(&round)).await?;
                    }
                }
                // Kept open until both ends have their last completion.
                sleep(QUIET * 4).await;
                Ok(())
            })
        })
    };
    let (first, second) = (play(cq_a, a, true)?, play(cq_b, b, false)?);
    let second = std::thread::spawn(second);
    first()?;
    second.join().expect("it does not panic")
}

fn idle_tasks_sleep(device: &Device) -> Result<()> {
    let wakings = Arc::new(AtomicUsize::new(0));
    let counter = wakings.clone();
    let count = move || _ = counter.fetch_add(1, Ordering::Relaxed);
    run_on(Builder::new_current_thread().on_thread_unpark(count), async {
        let rig = Rig::new(device)?;
        let ((a, b), pool) = (rig.pair(4, 4)?, rig.pool(2)?);
        b.recv.supply(&pool)?;
        a.send(Inline(b"first")).await?;
        let _held = b.recv().await?;
        // It waits for a message and for its pool at once.
        let waiter = tokio::spawn(async move { b.recv().await });
        sleep(QUIET).await;

        let (woken, spent) = (wakings.load(Ordering::Relaxed), thread_time()?);
        sleep(Duration::from_millis(400)).await;
        assert!(wakings.load(Ordering::Relaxed) - woken <= 4);
        assert!(thread_time()? - spent < Duration::from_millis(40));
        a.send(Inline(b"second")).await?;
        assert_eq!(waiter.await??.bytes(), b"second");
        Ok(())
    })
}

fn thread_time() -> Result<Duration> {
    Ok(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now()?.into())
}

fn a_supplied_queue_waits_for_its_pool(device: &Device) -> Result<()> {
    run(async {
        let rig = Rig::new(device)?;
        let srq = rig.pd.shared_recv_queue(&rig.cq, 4)?;
        let server = rig.pd.rc_queue_pair(&rig.cq).shared_recv_queue(&srq).build()?;
        let client = rig.pd.rc_queue_pair(&rig.cq).build()?;
        connect(&client, &server)?;
        let (client, server) = (rig.cq.queue_pair(client)?, rig.cq.queue_pair(server)?);
        assert_error(server.recv().await, ErrorKind::InvalidArgument, &["shared receive queue"]);

        let (requests, pool) = (rig.cq.shared_recv_queue(srq)?, rig.pool(1)?);
        // The pool comes when a task waits already, and is empty then.
        let (held, queue) = (pool.take().await, requests.clone());
        let first = tokio::spawn(async move { queue.next().await });
        sleep(QUIET).await;
        requests.supply(&pool)?;
        drop(held);
        sleep(QUIET).await;
        client.send(Inline(b"one")).await?;
        let first = first.await??;
        assert_eq!((first.bytes(), first.queue_pair()), (&b"one"[..], server.id()));

        let second = tokio::spawn(async move { requests.next().await });
        sleep(QUIET).await;
        std::thread::spawn(move || drop(first)).join().expect("it does not panic");
        sleep(QUIET).await;
        client.send(Inline(b"two")).await?;
        assert_eq!(second.await??.bytes(), b"two");
        Ok(())
    })
}

fn thousands_of_segments_and_one_notice(device: &Device) -> Result<()> {
    const COUNT: usize = 2001;
    run(async {
        let rig = Rig::new(device)?;
        let (a, b) = rig.pair(100, 2)?;
        let bytes = pattern(1, COUNT * 8);
        let source = rig.pd.frozen(&bytes, Access::empty())?;
        let target = rig.pd.region(bytes.len(), Access::REMOTE_READ | Access::REMOTE_WRITE)?;
        let reversed = |index| Segment {
            local_offset: index * 8,
            remote_offset: ((COUNT - 1 - index) * 8) as u64,
            length: 8,
        };
        let mut plan: Vec<_> = (0..COUNT).map(reversed).collect();
        b.recv.supply(&rig.pool(2)?)?;

        let landed = async {
            assert_eq!(b.recv().await?.bytes(), b"done");
            anyhow::Ok(target.to_vec())
        };
        let written = a.write_segments(&source, target.remote()?, &plan, Some(b"done"));
        let (landed, written) = tokio::join!(landed, written);
        written?;
        assert_bytes(&landed?, &bytes.rchunks(8).flatten().copied().collect::<Vec<_>>());
        assert!(timeout(QUIET, b.recv()).await.is_err());

        let copy = rig.pd.region(bytes.len(), Access::empty())?;
        a.read_segments(&copy, target.remote()?, &plan[..120]).await?;
        assert_bytes(&copy.to_vec()[..120 * 8], &bytes[..120 * 8]);

        plan[120].length = u32::MAX;
        let refused = a.write_segments(&source, target.remote()?, &plan, None).await;
        assert_error(refused, ErrorKind::InvalidArgument, &["after 100 segments", "local memory"]);
        Ok(())
    })
}

fn closing_and_failing_end_every_wait(device: &Device) -> Result<()> {
    run(async {
        let rig = Rig::new(device)?;
        let ((a, _b), pool) = (rig.pair(1, 2)?, rig.pool(3)?);
        a.recv.supply(&pool)?;
        let queue = a.recv.clone();
        let failures = tokio::spawn(async move {
            let mut statuses = Vec::new();
            loop {
                match queue.next().await {
                    Ok(completion) => statuses.push(completion.result().unwrap_err().status()),
                    Err(error) => return (statuses, error),
                }
            }
        });
        sleep(QUIET).await;
        a.abort()?;
        let (statuses, error) = failures.await?;
        assert_eq!(statuses, [Status::FLUSHED; 2]);
        assert_eq!(error.kind(), ErrorKind::InvalidState);
        let refused = a.post(Request::send(pool.take().await)).await.unwrap_err();
        assert_mentions(&refused, &["state ERR"]);
        drop(refused);
        assert_all_return(&pool, 3).await;

        let (idle, _peer) = rig.pair(1, 1)?;
        let queue = idle.recv.clone();
        let waiter = tokio::spawn(async move { queue.next().await });
        sleep(QUIET).await;
        idle.abort()?;
        assert_error(waiter.await?, ErrorKind::InvalidState, &["state ERR"]);

        let mut never_taken_over = rig.pd.rc_queue_pair(&rig.cq).build()?;
        never_taken_over.post_recv(pool.take().await, 0)?;
        drop(never_taken_over);
        assert_all_return(&pool, 3).await;

        let (no_room, _peer) = rig.pair(0, 0)?;
        assert_error(no_room.send(()).await, ErrorKind::Exhausted, &["depth of 0"]);
        assert_error(no_room.recv().await, ErrorKind::Exhausted, &["depth of 0"]);
        Ok(())
    })
}

fn other_queues_complete_by_tag(device: &Device) -> Result<()> {
    run(async {
        let rig = Rig::new(device)?;
        let builder = rig.pd.rc_queue_pair(&rig.cq);
        let (mut a, mut b) = (builder.build()?, builder.build()?);
        for tag in [1, 2] {
            b.post_recv(rig.pd.buffer(8)?, tag)?;
        }
        connect(&a, &b)?;
        a.post_send(Inline(b"early"), 7)?;
        sleep(QUIET).await;
        // What it received before it was taken over goes with it.
        let b = rig.cq.queue_pair(b)?;
        let sent = rig.cq.next().await?;
        assert_eq!((sent.opcode(), sent.tag()), (Opcode::SEND, 7));
        let received = b.recv().await?;
        assert_eq!((received.bytes(), received.tag()), (&b"early"[..], 1));

        let elsewhere = CompletionQueue::new(rig.pd.context().create_cq(1)?)?;
        assert_error(
            elsewhere.queue_pair(a),
            ErrorKind::InvalidArgument,
            &["another completion queue"],
        );
        Ok(())
    })
}

fn a_runtime_that_ends_is_an_error(device: &Device) -> Result<()> {
    let context = device.open()?;
    let outside = CompletionQueue::new(context.create_cq(1)?);
    assert_error(outside, ErrorKind::InvalidState, &["no tokio runtime"]);

    let runtime = Builder::new_current_thread().enable_all().build()?;
    let cq = runtime.block_on(async { CompletionQueue::new(context.create_cq(1)?) })?;
    let waiter = std::thread::spawn(move || {
        run(async {
            assert_error(cq.next().await, ErrorKind::InvalidState, &["has shut down"]);
            Ok(())
        })
    });
    std::thread::sleep(QUIET);
    drop(runtime);
    waiter.join().expect("it does not panic")
}

fn events_and_a_silent_peer(_: &Device) -> Result<()> {
    let device = Network::new().add_device(Limits::default())?;
    run(async {
        let rig = Rig::new(&device)?;
        let (events, (a, _b)) = (Events::new(rig.pd.context())?, rig.pair(4, 4)?);
        a.probe(PATIENCE).await?;
        assert!(timeout(QUIET, events.next()).await.is_err());

        let faults = device.faults().clone();
        let port_goes_down = async { faults.set_port_down(true) };
        let (event, ()) = tokio::join!(events.next(), port_goes_down);
        assert_eq!(
            event.map(|event| (event.kind, event.subject))?,
            (EventKind::PORT_ERR, Subject::Port(1))
        );
        assert_error(a.probe(QUIET).await, ErrorKind::TimedOut, &["did not answer"]);
        assert_enters_error_state(&a);
        Ok(())
    })
}
