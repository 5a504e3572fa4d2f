//! Drops and forgets objects in every order, with work in flight and a peer that keeps sending.
//!
//! Forgetting does nothing, so its place in an order cannot matter. All orders of dropping each
//! subset, with the rest forgotten, therefore cover every mix of the two.

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rdma_verbs::memmap2::MmapMut;
use rdma_verbs::{
    Access, Buffer, BufferPool, CompletionQueue, Context, Features, Frozen, QueuePair, RemoteRegion,
};
use rdma_verbs_tests::*;
use std::any::Any;
use std::collections::HashMap;
use std::time::Duration;
use std::{iter, mem, thread};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Object {
    Context,
    Domain,
    Channel,
    Poller,
    PollerHandle,
    SendQueue,
    RecvQueue,
    Handle,
    Pool,
    Buffer,
    Region,
    Frozen,
}

use Object as O;

/// The objects that keep the queue pair open.
const QUEUE_PAIR: [Object; 3] = [O::SendQueue, O::RecvQueue, O::Handle];

type Build = fn(Context, &Safe) -> Result<Subject>;

/// Five objects have 326 fates, and all twelve would have a billion. Whatever is not in a set is
/// dropped first, so that it keeps nothing alive.
const SETS: [(&str, Build, [Object; 5]); 4] = [
    ("parents", Subject::safe, [O::Context, O::Domain, O::Poller, O::PollerHandle, O::Handle]),
    ("queues", Subject::safe, [O::SendQueue, O::RecvQueue, O::Handle, O::Poller, O::Pool]),
    ("memory", Subject::safe, [O::Pool, O::Buffer, O::Region, O::Frozen, O::RecvQueue]),
    ("raw", Subject::raw, [O::Context, O::Domain, O::Channel, O::Poller, O::SendQueue]),
];

const LENGTH: usize = 512;
/// One for each step of an order, one before and one after.
const RECEIVES: usize = 7;

pub fn add(suite: &mut Suite) {
    for (name, build, set) in SETS {
        suite
            .case(format!("orders/{name}/forget_some"), move |device| {
                let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
                setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
                let context = device.open()?;
                let partial = (0..set.len()).flat_map(|count| orders(&set, count));
                let mut partial = partial.step_by(stride(&context));
                partial.try_for_each(|order| live_through(&context, build, &set, &order))
            })
            .leaks();
        suite.case(format!("orders/{name}/drop_all"), move |device| {
            let stride = stride(&device.open()?);
            let before = Resources::baseline(device)?;
            for order in orders(&set, set.len()).into_iter().step_by(stride) {
                live_through(&device.open()?, build, &set, &order)?;
                before.assert_restored(order)?;
            }
            Ok(())
        });
    }
}

/// A managed connection is slow to make, so such a device gets a sample of the orders.
fn stride(context: &Context) -> usize {
    if context.capabilities().features.contains(Features::ENDPOINT_CONNECT) { 1 } else { 11 }
}

/// Every sequence of `count` different objects of `set`.
fn orders(set: &[Object], count: usize) -> Vec<Vec<Object>> {
    if count == 0 {
        return vec![Vec::new()];
    }
    let mut longer = Vec::new();
    for order in orders(set, count - 1) {
        let unused = set.iter().filter(|object| !order.contains(object));
        longer.extend(unused.map(|next| [&order[..], &[*next]].concat()));
    }
    longer
}

/// One end of a connection, as loose objects with work in flight: receives, and a send that waits
/// for the peer's receive if the device can wait.
struct Subject {
    objects: HashMap<Object, Box<dyn Any>>,
    /// Memory that the peer may write for as long as the queue pair is open.
    window: RemoteRegion,
    /// What a raw program must keep until its queue pair has closed.
    _lent: Option<rdma_verbs::Region>,
}

fn setup() -> Setup {
    Setup::patient().depth(RECEIVES as u32)
}

fn boxed(object: Object, value: impl Any) -> (Object, Box<dyn Any>) {
    (object, Box::new(value))
}

impl Subject {
    fn safe(context: Context, peer: &Safe) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let Safe { mut qp, cq } = Safe::new(pd.clone(), &setup())?;
        connect(&qp, &peer.qp)?;
        let waits = has(&pd, Features::RNR_RETRY);
        let mut pool = pd.buffer_pool(RECEIVES + usize::from(waits), LENGTH)?;
        let mut buffer = pool.take()?;
        buffer.resize(LENGTH, FILLER)?;
        qp.recv.replenish(&mut pool, 0)?;
        let frozen = pd.frozen(&pattern(0, LENGTH), Access::empty())?;
        let region = pd.region(LENGTH, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        let window = region.remote()?;
        // The first waits for the peer's receive, and the second for one that never comes.
        qp.post_send(frozen.clone(), 0)?;
        if waits {
            qp.post_send(region.clone(), 0)?;
        } else {
            // Here the last receive is what never completes.
            qp.post_recv(region.clone(), 0)?;
        }
        let (handle, QueuePair { send, recv }) = (qp.handle(), qp);
        let objects = [
            boxed(O::Context, context),
            boxed(O::Domain, pd),
            boxed(O::PollerHandle, cq.handle()),
            boxed(O::Poller, cq),
            boxed(O::SendQueue, send),
            boxed(O::RecvQueue, recv),
            boxed(O::Handle, handle),
            boxed(O::Pool, pool),
            boxed(O::Buffer, buffer),
            boxed(O::Region, region),
            boxed(O::Frozen, frozen),
        ];
        Ok(Self { objects: objects.into(), window, _lent: None })
    }

    fn raw(context: Context, peer: &Safe) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let mut end = Raw::new(pd.clone(), &setup())?;
        connect(&end.qp, &peer.qp)?;
        let memory = pd.region(2 * LENGTH, Access::REMOTE_WRITE | Access::REMOTE_READ)?;
        let (source, sink) = (memory.slice(..LENGTH)?, memory.slice(LENGTH..)?);
        source.write(0, &pattern(0, LENGTH))?;
        let window = sink.remote()?;
        let sink = [sink];
        (0..RECEIVES).try_for_each(|_| end.recv(0, &sink))?;
        end.post(0, Op::Send, &[source])?;
        end.cq.arm()?;
        let Raw { qp, cq, channel, .. } = end;
        let objects = [
            boxed(O::Context, context),
            boxed(O::Domain, pd),
            boxed(O::Channel, channel),
            boxed(O::Poller, cq),
            boxed(O::SendQueue, qp.send),
            boxed(O::RecvQueue, qp.recv),
        ];
        Ok(Self { objects: objects.into(), window, _lent: Some(memory) })
    }

    fn get<T: Any>(&mut self, object: Object) -> Option<&mut T> {
        self.objects.get_mut(&object)?.downcast_mut()
    }

    fn is_open(&self) -> bool {
        QUEUE_PAIR.iter().any(|object| self.objects.contains_key(object))
    }

    /// Takes every buffer that the library is willing to give.
    fn reclaim(&mut self) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        if let Some(cq) = self.get::<CompletionQueue>(O::Poller) {
            buffers.extend(cq.poll().filter_map(|completion| completion.into_buffer()));
        }
        if let Some(pool) = self.get::<BufferPool>(O::Pool) {
            buffers.extend(iter::from_fn(|| pool.take().ok()));
        }
        buffers
    }

    fn assert_own_memory_intact(&mut self) {
        if let Some(buffer) = self.get::<Buffer>(O::Buffer) {
            assert_bytes(buffer, &[FILLER; LENGTH]);
        }
        if let Some(frozen) = self.get::<Frozen>(O::Frozen) {
            assert_bytes(frozen, &pattern(0, LENGTH));
        }
    }
}

/// Memory that is the program's alone: handed back, or newly allocated where freed memory was.
#[derive(Default)]
struct Canaries(Vec<Box<dyn AsRef<[u8]>>>);

impl Canaries {
    fn plant(&mut self, subject: &mut Subject) -> Result<()> {
        for mut buffer in subject.reclaim() {
            buffer.clear();
            buffer.resize(LENGTH, FILLER)?;
            self.0.push(Box::new(buffer));
        }
        let mut page = MmapMut::map_anon(4096)?;
        page.fill(FILLER);
        self.0.push(Box::new(page));
        for length in [64, LENGTH] {
            self.0.push(Box::new(vec![FILLER; length]));
        }
        Ok(())
    }

    fn are_alive(&self) -> bool {
        self.0.iter().all(|canary| (**canary).as_ref().iter().all(|byte| *byte == FILLER))
    }
}

/// Drops the objects of `order`, in that order, and forgets the rest of `set`.
fn live_through(peers: &Context, build: Build, set: &[Object], order: &[Object]) -> Result<()> {
    let mut peer = Safe::new(peers.alloc_pd()?, &Setup::patient().depth(2 * RECEIVES as u32))?;
    let noise = peer.pd().frozen(&[!FILLER; LENGTH], Access::empty())?;
    let waits = has(peer.pd(), Features::RNR_RETRY);
    let post_recv =
        |peer: &mut Safe| -> Result<()> { Ok(peer.qp.post_recv(peer.pd().buffer(LENGTH)?, 3)?) };
    let assert_next_is = |peer: &mut Safe, bytes: &[u8]| {
        assert_bytes(next_completion(&mut peer.cq).bytes(), bytes);
    };
    if !waits {
        post_recv(&mut peer)?;
    }
    let mut subject = build(peers.device().open()?, &peer)?;
    if !waits {
        assert_next_is(&mut peer, &pattern(0, LENGTH));
    }
    subject.objects.retain(|object, _| set.contains(object));
    let mut canaries = Canaries::default();

    // The peer's traffic races with each drop. One more burst comes after the last.
    for object in order.iter().map(Some).chain([None]) {
        let mut burst = peer.qp.batch();
        let posted = burst
            .post_send(noise.clone(), 1)
            .and_then(|()| burst.post_write(noise.clone(), subject.window, 2));
        burst.submit();
        // The peer may learn that a managed connection has ended.
        if waits || subject.is_open() {
            posted?;
        }
        drop(object.and_then(|object| subject.objects.remove(object)));
        canaries.plant(&mut subject)?;
        if subject.is_open() {
            assert!(peer.outcome(1).and(peer.outcome(2)).is_ok(), "it closed early in {order:?}");
        }
    }
    subject.assert_own_memory_intact();
    let is_open = subject.is_open();
    subject.objects.drain().for_each(mem::forget);

    if is_open && waits {
        post_recv(&mut peer)?;
        assert_next_is(&mut peer, &pattern(0, LENGTH));
    } else if is_open {
        // Only this shows that the bursts arrived.
        peer.qp.post_read(peer.pd().buffer(LENGTH)?, subject.window, 4)?;
        assert_next_is(&mut peer, &noise);
    } else {
        // Nothing tells when packets for a closed queue pair have been dealt with.
        thread::sleep(Duration::from_millis(1));
    }
    assert!(canaries.are_alive(), "late traffic hit the program's memory in {order:?}");
    Ok(())
}
