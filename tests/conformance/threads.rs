//! Objects on threads of their own.

use crate::pool::assert_all_back;
use rdma_verbs::{
    Buffer, BufferPool, Completion, CompletionError, CompletionQueue, CompletionQueueHandle,
    Context, Device, Endpoint, Error, Features, Frozen, Inline, Memory, ProtectionDomain,
    QueuePair, QueuePairBuilder, QueuePairHandle, RecvQueue, Region, Rejected, RemoteRegion,
    SendQueue, raw,
};
use rdma_verbs_tests::*;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        sender_receiver_and_poller,
        closing_wakes_a_sleeping_poller,
        connections_come_and_go_under_a_poller,
    );
}

/// Every object moves between threads and borrows nothing, and control handles are cloneable too.
const _: () = {
    const fn free<T: Send + Sync + 'static>() {}
    const fn shared<T: Send + Sync + Clone + 'static>() {}
    shared::<(Device, Context, ProtectionDomain, CompletionQueueHandle, QueuePairHandle)>();
    shared::<(QueuePairBuilder, Frozen, Region, RemoteRegion, Endpoint, Error, CompletionError)>();
    shared::<(raw::CompletionChannel, raw::CompletionQueueHandle, raw::WorkCompletion)>();
    free::<(CompletionQueue, QueuePair, SendQueue, RecvQueue, Completion)>();
    free::<(Buffer, BufferPool, Memory, Rejected<Buffer>)>();
    free::<(raw::CompletionQueue, raw::QueuePair, raw::SendQueue, raw::RecvQueue, raw::MemoryRegion)>(
    );
};

fn sender_receiver_and_poller(device: &Device) -> Result<()> {
    const DEPTH: usize = 8;
    const TOTAL: u64 = 1000;
    const RECEIVE: u64 = u64::MAX;
    let end = Safe::open(device, &Setup::patient().depth(DEPTH as u32))?;
    connect_to_itself(&end.qp)?;
    let waits = has(end.pd(), Features::RNR_RETRY);
    let mut pool = end.pd().buffer_pool(2 * DEPTH, 100)?;
    let Safe { qp: QueuePair { mut send, mut recv }, mut cq } = end;
    // A buffer that comes back is also the proof that its queue has a free slot.
    let ((to_sender, for_sender), (to_receiver, for_receiver)) = (mpsc::channel(), mpsc::channel());
    for _ in 0..DEPTH {
        to_sender.send(pool.take()?)?;
        to_receiver.send(pool.take()?)?;
    }
    let (posted, credits) = mpsc::channel();
    let sender = thread::spawn(move || -> Result<_> {
        for number in 0..TOTAL {
            let mut buffer: Buffer = for_sender.recv_timeout(PATIENCE)?;
            buffer.clear();
            buffer.extend_from_slice(&pattern(number, 100))?;
            if !waits {
                credits.recv_timeout(PATIENCE)?;
            }
            send.post_send(buffer, number)?;
        }
        Ok((send, for_sender, credits))
    });
    let receiver = thread::spawn(move || -> Result<_> {
        for _ in 0..TOTAL {
            recv.post_recv::<Buffer>(for_receiver.recv_timeout(PATIENCE)?, RECEIVE)?;
            posted.send(())?;
        }
        Ok((recv, for_receiver))
    });
    let (mut sent, mut received) = (0, 0);
    while sent + received < 2 * TOTAL {
        let completion = next_completion(&mut cq);
        completion.result()?;
        let (count, owner) = match completion.tag() {
            RECEIVE => (&mut received, &to_receiver),
            _ => (&mut sent, &to_sender),
        };
        assert_bytes(completion.bytes(), &pattern(*count, 100));
        *count += 1;
        owner.send(completion.into_buffer().expect("a buffer was posted"))?;
    }
    drop((sender.join().unwrap()?, receiver.join().unwrap()?));
    assert_all_back(&mut pool);
    Ok(())
}

fn closing_wakes_a_sleeping_poller(device: &Device) -> Result<()> {
    let mut end = Safe::open(device, &Setup::default())?;
    end.qp.post_recv(end.pd().buffer(8)?, 1)?;
    let Safe { qp, mut cq } = end;
    let (id, closing, start) = (qp.id(), closing_status(qp.pd()), Instant::now());
    let closer = thread::spawn(move || {
        thread::sleep(2 * QUIET);
        drop(qp);
    });
    let completion = next_completion(&mut cq);
    assert!(start.elapsed() < PATIENCE, "only the timeout woke it");
    assert_eq!((completion.queue_pair(), completion.tag()), (id, 1));
    assert_eq!(completion.result().unwrap_err().status(), closing);
    closer.join().unwrap();
    Ok(())
}

/// Each connection closes while its messages are on their way, and the poller is at work.
fn connections_come_and_go_under_a_poller(device: &Device) -> Result<()> {
    const CONNECTIONS: u64 = 60;
    const EACH: u64 = 8;
    let pd = device.open()?.alloc_pd()?;
    let mut cq = pd.context().create_cq((CONNECTIONS * EACH) as u32)?;
    let builder = pd.rc_queue_pair(&cq).depth(EACH as u32 / 2);
    let mut pool = pd.buffer_pool((CONNECTIONS * EACH) as usize, 8)?;
    let opener = thread::spawn(move || -> Result<_> {
        for connection in 0..CONNECTIONS {
            let mut qp = builder.build()?;
            connect_to_itself(&qp)?;
            for tag in (connection * EACH..).step_by(2).take(EACH as usize / 2) {
                qp.post_recv(pool.take()?, tag)?;
                qp.post_send(Inline(&tag.to_ne_bytes()), tag + 1)
                    .map_err(|rejected| rejected.error)?;
            }
        }
        Ok(pool)
    });
    let mut tags = Vec::new();
    for completion in take_completions(&mut cq, (CONNECTIONS * EACH) as usize) {
        if completion.result().is_ok() && completion.tag() % 2 == 0 {
            assert_eq!(completion.bytes(), completion.tag().to_ne_bytes());
        }
        tags.push(completion.tag());
    }
    tags.sort_unstable();
    assert!(tags.into_iter().eq(0..CONNECTIONS * EACH));
    assert_all_back(&mut opener.join().unwrap()?);
    take_completions(&mut cq, 0);
    assert_all_room_is_back(&mut cq);
    Ok(())
}
