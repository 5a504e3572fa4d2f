//! Two threads connect a queue pair each. One sends messages, and the other sends them back.
//!
//! Run it with `cargo run --release --example pingpong`.

use rdma_verbs::{Buffer, BufferPool, CompletionQueue, Context, QueuePair};
use std::sync::mpsc::channel;
use std::thread;
use std::time::{Duration, Instant};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const ROUND_TRIPS: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(10);

fn main() -> Result<()> {
    let context = Context::open_default()?;
    let (mut client, server) = (Connection::new(&context)?, Connection::new(&context)?);

    // The channels stand for any way to reach the peer, such as a TCP socket.
    let ((to_server, from_client), (to_client, from_server)) = (channel(), channel());
    let server = thread::spawn(move || {
        // Connecting before answering makes the server ready for the client's first message.
        server.qp.connect(&from_client.recv()?)?;
        to_client.send(server.qp.endpoint()?)?;
        echo(server)
    });
    to_server.send(client.qp.endpoint()?)?;
    client.qp.connect(&from_server.recv()?)?;

    let start = Instant::now();
    for round in 0..ROUND_TRIPS {
        let text = format!("ping {round}");
        let mut message = client.pool.take()?;
        message.extend_from_slice(text.as_bytes())?;
        client.send(message)?;
        assert_eq!(*client.receive()?, *text.as_bytes());
    }
    let each = start.elapsed() / ROUND_TRIPS;

    // The client stays open until the server has had its last message acknowledged.
    server.join().expect("the server panicked")?;
    println!(
        "{ROUND_TRIPS} round trips on {}, all intact, {each:.1?} each",
        context.device().name()
    );
    Ok(())
}

fn echo(mut server: Connection) -> Result<()> {
    for _ in 0..ROUND_TRIPS {
        // The buffer that was received into is sent as it is, without a copy.
        let message = server.receive()?;
        server.send(message)?;
    }
    Ok(())
}

struct Connection {
    qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    pool: BufferPool,
}

impl Connection {
    fn new(context: &Context) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let (sent, received) = (context.create_cq(1)?, context.create_cq(1)?);
        let mut qp = pd.rc_queue_pair(&sent).recv_cq(&received).depth(1).build()?;
        let mut pool = pd.buffer_pool(2, 4096)?;

        // A message needs a receive that is already waiting for it.
        qp.post_recv(pool.take()?, 0)?;
        Ok(Self { qp, sent, received, pool })
    }

    /// The buffer moves into the queue, comes back in the completion, and drops into the pool.
    fn send(&mut self, message: Buffer) -> Result<()> {
        self.qp.post_send(message, 0)?;
        self.sent.wait_one(TIMEOUT)?.result()?;
        Ok(())
    }

    fn receive(&mut self) -> Result<Buffer> {
        let completion = self.received.wait_one(TIMEOUT)?;
        completion.result()?;
        self.qp.post_recv(self.pool.take()?, 0)?;
        Ok(completion.into_buffer().expect("a buffer was posted"))
    }
}
