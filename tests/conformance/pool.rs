//! Buffers and their pools.

use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{BufferPool, Device, ErrorKind, Memory};
use rdma_verbs_tests::*;
use std::io::Write;
use std::sync::mpsc;
use std::{iter, thread};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        buffer_never_grows_past_its_capacity,
        buffers_do_not_overlap,
        buffers_return_from_other_threads,
        buffers_outlive_their_pool,
        cut_from_a_mapping_without_a_copy,
        replenish_stops_at_the_queue_or_the_pool,
    );
}

/// Checks that each buffer is in the pool, and only once.
#[track_caller]
pub fn assert_all_back(pool: &mut BufferPool) {
    let count = pool.count();
    let buffers: Vec<_> = iter::from_fn(|| pool.take().ok()).take(count + 1).collect();
    assert_eq!(buffers.len(), count);
    let mut addresses: Vec<_> = buffers.iter().map(|buffer| buffer.as_ptr()).collect();
    addresses.sort_unstable();
    addresses.dedup();
    assert_eq!(addresses.len(), count);
}

fn buffer_never_grows_past_its_capacity(device: &Device) -> Result<()> {
    let mut buffer = device.open()?.alloc_pd()?.buffer(10)?;
    assert_eq!((buffer.len(), buffer.capacity()), (0, 10));
    buffer.extend_from_slice(b"abcd")?;
    buffer.resize(6, b'.')?;
    for refused in [buffer.extend_from_slice(b"12345"), buffer.resize(11, 0), buffer.set_len(11)] {
        assert_error(refused, ErrorKind::LimitExceeded, &["11 bytes", "capacity is 10"]);
    }
    assert_eq!(buffer.write(b"123456")?, 4);
    assert_eq!(&buffer[..], b"abcd..1234");
    Ok(())
}

fn buffers_do_not_overlap(device: &Device) -> Result<()> {
    let mut pool = device.open()?.alloc_pd()?.buffer_pool(50, 100)?;
    assert_eq!((pool.count(), pool.buffer_capacity()), (50, 100));
    let mut buffers = Vec::new();
    for seed in 0..50 {
        buffers.push_mut(pool.take()?).extend_from_slice(&pattern(seed, 100))?;
    }
    assert_error(pool.take(), ErrorKind::Exhausted, &["all 50 buffers"]);
    for (seed, buffer) in (0..).zip(buffers) {
        assert_bytes(&buffer, &pattern(seed, 100));
    }
    assert!(pool.take()?.is_empty());
    assert_all_back(&mut pool);
    Ok(())
}

fn buffers_return_from_other_threads(device: &Device) -> Result<()> {
    let mut pool = device.open()?.alloc_pd()?.buffer_pool(64, 8)?;
    thread::scope(|scope| -> Result<()> {
        // Three queues of 16, and a buffer in each thread's hand, never empty the pool.
        let droppers = [(); 3].map(|()| {
            let (sender, receiver) = mpsc::sync_channel::<(u64, rdma_verbs::Buffer)>(16);
            scope.spawn(move || {
                for (number, buffer) in receiver {
                    assert_eq!(*buffer, number.to_ne_bytes());
                }
            });
            sender
        });
        for (number, dropper) in (0..20_000u64).zip(droppers.iter().cycle()) {
            let mut buffer = pool.take()?;
            buffer.extend_from_slice(&number.to_ne_bytes())?;
            dropper.send((number, buffer))?;
        }
        Ok(())
    })?;
    assert_all_back(&mut pool);
    Ok(())
}

fn buffers_outlive_their_pool(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let before = Resources::now()?;
    let (mut near, mut far) = (a.pd().buffer_pool(4, 4096)?, b.pd().buffer_pool(4, 4096)?);
    let mut message = near.take()?;
    b.qp.post_recv(far.take()?, 1)?;
    drop((near, far));
    message.extend_from_slice(b"orphan")?;
    a.qp.post_send(message, 2)?;
    a.succeeds(2);
    let received = next_completion(&mut b.cq);
    assert_eq!(received.bytes(), b"orphan");
    assert!(Resources::now()?.mapped_bytes > before.mapped_bytes || is_sanitized());
    thread::spawn(|| drop(received)).join().unwrap();
    assert_eq!(Resources::now()?.pinned_kib, before.pinned_kib);
    Ok(())
}

fn cut_from_a_mapping_without_a_copy(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    let bytes = pattern(1, 1000);
    let mut source = MmapMut::map_anon(1000)?;
    source.copy_from_slice(&bytes);
    let sink = MmapMut::map_anon(3500)?;
    let (source_address, sink_addresses) = (source.as_ptr(), sink.as_ptr_range());

    let refused = Memory::from(sink).into_pool(b.pd(), 3501).unwrap_err();
    assert_mentions(&refused, &["capacity is 3501", "3500"]);
    let mut pool = refused.memory.into_pool(b.pd(), 1000)?;
    assert_eq!(pool.count(), 3);
    b.qp.post_recv(pool.take()?, 1)?;
    a.qp.post_send(Memory::from(source).into_buffer(a.pd())?, 2)?;
    assert_eq!(next_completion(&mut a.cq).bytes().as_ptr(), source_address);
    let received = next_completion(&mut b.cq);
    assert_bytes(received.bytes(), &bytes);
    assert!(sink_addresses.contains(&received.bytes().as_ptr()));
    Ok(())
}

fn replenish_stops_at_the_queue_or_the_pool(device: &Device) -> Result<()> {
    let mut end = Safe::open(device, &Setup::default().depth(5))?;
    let (mut small, mut large) = (end.pd().buffer_pool(3, 8)?, end.pd().buffer_pool(3, 8)?);
    assert_eq!(end.qp.recv.replenish(&mut small, 0)?, 3);
    assert_eq!(end.qp.recv.replenish(&mut large, 0)?, 2);
    assert_eq!(end.qp.recv.replenish(&mut large, 0)?, 0);
    large.take()?;
    Ok(())
}
