//! The steps from listing devices to a first message, in parts, as a sweep costs their square.

use crate::heap::DEPTH;
use rdma_verbs::raw::{self, CompletionChannel};
use rdma_verbs::{
    Access, BufferPool, CompletionQueue, Context, Device, Error, ErrorKind, Features, QueuePair,
    Result, cm,
};
use rdma_verbs_tests::{PATIENCE, ipv4_of, pattern};
use std::any::Any;
use std::net::SocketAddr;
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

/// Too long to go inline, so the device reads the sender's memory.
const MESSAGE_BYTES: usize = 2000;

/// It calls its second argument where the shortage is to begin.
pub type SetUp = fn(&Stage, &dyn Fn()) -> Result<Made, Errors>;

/// What the set-ups of one sweep share.
pub struct Stage {
    device: Device,
    address: SocketAddr,
    /// It stays open, or closing it would hide what leaks inside.
    context: OnceLock<Context>,
}

/// What a set-up has made, which lasts until the shortage is over.
pub struct Made {
    /// What it has learnt, which a shortage must not change.
    pub findings: String,
    _objects: Box<dyn Any>,
}

/// Those of both ends, as the end that is short may leave the other only a refusal.
#[derive(Debug)]
pub struct Errors(pub Vec<Error>);

impl<E: Into<Error>> From<E> for Errors {
    fn from(error: E) -> Self {
        Self(vec![error.into()])
    }
}

fn made(findings: impl ToString, objects: impl Any) -> Result<Made, Errors> {
    Ok(Made { findings: findings.to_string(), _objects: Box::new(objects) })
}

impl Stage {
    pub fn new(device: &Device) -> anyhow::Result<Self> {
        let address = match device.name().starts_with("roce") {
            // Asking would open the device, and a sweep may be about the first time.
            true => (rdma_verbs_tests::own_loopback(), 0).into(),
            false => ipv4_of(device)?,
        };
        Ok(Self { device: device.clone(), address, context: OnceLock::new() })
    }

    /// The one that the connection manager uses too.
    fn context(&self) -> &Context {
        self.context.get_or_init(|| {
            let route = cm::resolve(SocketAddr::new(self.address.ip(), 1));
            route.expect("the first run has plenty").context().clone()
        })
    }
}

/// Lists, opens and queries, and makes the queue pair that starts a context's thread.
pub fn opening(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    begin();
    let device = Device::find(stage.device.name())?;
    let context = device.open()?;
    let identity = (device.guid(), device.provider(), device.transport());
    let findings = format!("{:?}", (identity, context.query_port(1)?, context.query_gids(1)?));
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(2)?);
    made(findings, pd.rc_queue_pair(&cq).depth(1).build()?)
}

/// Starts all that a process keeps for ever.
pub fn first_use(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    begin();
    made("", (cm::Listener::bind(stage.address)?, stage.device.open()?))
}

/// Makes one object of every kind.
pub fn objects(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    objects_of_depth(stage, begin, 8)
}

pub fn deep_queues(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    objects_of_depth(stage, begin, DEPTH)
}

fn objects_of_depth(stage: &Stage, begin: &dyn Fn(), depth: u32) -> Result<Made, Errors> {
    let context = stage.context();
    let has = |features| context.capabilities().features.contains(features);
    let mut objects: Vec<Box<dyn Any>> = Vec::new();
    begin();
    let pd = context.alloc_pd()?;
    objects.push(Box::new(pd.buffer_pool(depth as usize, 64)?));
    objects.push(Box::new(pd.frozen(&[7; 5000], Access::REMOTE_READ)?));
    objects.push(Box::new(pd.region(5000, Access::REMOTE_WRITE)?));
    objects.push(Box::new(CompletionChannel::create(context)?));

    let cq = context.create_cq(depth)?;
    let srq = pd.shared_recv_queue(&cq, depth)?;
    let (sent, received) = (context.create_cq(depth)?, context.create_cq(depth)?);
    let builder = pd.rc_queue_pair(&sent).recv_cq(&received);
    objects.push(Box::new(builder.depth(depth).build()?));
    let small = context.create_cq(1)?;
    objects.push(Box::new(pd.rc_queue_pair(&small).depth(1).shared_recv_queue(&srq).build()?));
    if has(Features::DATAGRAMS) {
        let (sent, received) = (context.create_cq(depth)?, context.create_cq(depth)?);
        let qp = pd.ud_queue_pair(&sent).recv_cq(&received).depth(depth).build()?;
        objects.push(Box::new((qp.destination(&qp.endpoint()?)?, qp)));
    }
    if has(Features::CQ_RESIZE) {
        context.create_cq(1)?.resize(depth)?;
    }
    if has(Features::SRQ_RESIZE) {
        raw::SharedRecvQueue::create(&pd, 1, 1)?.resize(depth)?;
    }
    made("", objects)
}

/// One end, with a receive posted.
struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    pool: BufferPool,
}

impl End {
    fn new(context: &Context) -> Self {
        let new = || {
            let (pd, cq) = (context.alloc_pd()?, context.create_cq(2)?);
            let mut qp = pd.rc_queue_pair(&cq).depth(1).build()?;
            let mut pool = pd.buffer_pool(2, MESSAGE_BYTES)?;
            qp.post_recv(pool.take()?, 0)?;
            Ok::<_, Error>(Self { qp, cq, pool })
        };
        new().expect("the shortage has not begun")
    }

    fn greet(mut self, mut peer: Self) -> Result<Made, Errors> {
        let (mut buffer, bytes) = (self.pool.take()?, pattern(1, MESSAGE_BYTES));
        buffer.extend_from_slice(&bytes)?;
        // It takes a descriptor that a wait needs only if the message is slow.
        peer.cq.arm()?;
        self.qp.post_send(buffer, 1)?;
        // A failure flushes the receive too, in either order.
        let mut completions = std::iter::repeat_with(|| self.cq.wait_one(PATIENCE));
        let sent = completions.find(|next| next.as_ref().map_or(true, |next| next.tag() == 1));
        sent.expect("they never end")?.result()?;
        let arrival = peer.cq.wait_one(PATIENCE)?;
        arrival.result()?;
        made(arrival.bytes() == bytes, (self, peer))
    }
}

/// Connects by endpoints, and sends a message.
pub fn by_endpoint(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    let [a, b] = [(); 2].map(|()| End::new(stage.context()));
    begin();
    a.qp.connect(&b.qp.endpoint()?)?;
    b.qp.connect(&a.qp.endpoint()?)?;
    a.greet(b)
}

/// Listens, connects by address, and sends a message.
pub fn by_manager(stage: &Stage, begin: &dyn Fn()) -> Result<Made, Errors> {
    let [client, server] = [(); 2].map(|()| End::new(stage.context()));
    let (client_qp, (tell, told)) = (client.qp.handle().clone(), mpsc::sync_channel(0));
    // The thread is the test's, so it runs before the shortage.
    let dialer = thread::spawn(move || {
        let Some(address) = told.iter().flatten().next() else { return Ok(None) };
        Ok(Some(cm::resolve(address)?.connect(&client_qp, b"")?))
    });
    tell.send(None::<SocketAddr>).expect("the thread listens");
    begin();
    let accept = || {
        let tell = tell;
        let listener = cm::Listener::bind(stage.address)?;
        tell.send(Some(listener.local_addr())).expect("the thread listens");
        while !dialer.is_finished() {
            match listener.next(Duration::from_millis(2)) {
                Err(error) if error.kind() == ErrorKind::TimedOut => {}
                request => return request?.accept(&server.qp, b"").map(Some),
            }
        }
        Ok(None)
    };
    let ends: [Result<_>; 2] = [accept(), dialer.join().expect("the client does not panic")];
    let failures = ends.iter().filter_map(|end| end.as_ref().err().cloned());
    let mut errors: Vec<_> = failures.collect();
    if errors.is_empty() {
        match client.greet(server) {
            Ok(made) => return Ok(made),
            Err(Errors(more)) => errors = more,
        }
    }
    let connections = ends.iter().flatten().flatten();
    errors.extend(connections.filter_map(cm::Connection::why_closed));
    Err(Errors(errors))
}
