//! One end's connections, and its memory.

use crate::game::Game;
use anyhow::Result;
use rdma_verbs::{Access, Context, ProtectionDomain, QueuePairHandle, Region, RemoteRegion, cm};
use std::net::SocketAddr;

const PAGE: usize = 4096;
/// From this size on, the source and the sink are the same bytes, so that a guest has room.
const PAST_CACHES: usize = 1 << 28;

pub struct Side {
    pub pd: ProtectionDomain,
    /// All messages use the same bytes, as in the usual benchmarks.
    pub source: Region,
    pub sink: Region,
    /// The server's `sink`, once connected.
    pub target: RemoteRegion,
    /// How many queue pairs to connect.
    pub count: usize,
    way: Way,
}

/// Each holds the first connection until its queue pair exists, as that picks the context.
enum Way {
    Server(Box<cm::Listener>, Option<cm::Request>),
    Client(SocketAddr, Option<cm::Route>),
}

impl Side {
    pub fn listen(address: &str, game: Game) -> Result<Self> {
        let listener = cm::Listener::bind((address, 0))?;
        println!("{}", listener.local_addr().port());
        let first = listener.next(None)?;
        let (context, count) = (first.context().clone(), game.queue_pairs * game.threads);
        Self::new(&context, game, count, Way::Server(listener.into(), Some(first)))
    }

    pub fn dial(address: &str, port: u16, game: Game) -> Result<Self> {
        let first = cm::resolve((address, port))?;
        let context = first.context().clone();
        Self::new(&context, game, game.queue_pairs, Way::Client(first.peer_addr(), Some(first)))
    }

    fn new(context: &Context, game: Game, count: usize, way: Way) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let gap = if game.size < PAST_CACHES { game.size.next_multiple_of(PAGE) } else { 0 };
        let memory = pd.region(gap + game.size.max(1), Access::REMOTE_WRITE)?;
        for page in (0..memory.len()).step_by(PAGE) {
            memory.write(page, &[1])?;
        }
        let (source, sink) = (memory.slice(..game.size)?, memory.slice(gap..gap + game.size)?);
        Ok(Self { pd, target: sink.remote()?, source, sink, count, way })
    }

    pub fn is_client(&self) -> bool {
        matches!(self.way, Way::Client(..))
    }

    /// siw can overlook a message that comes while it is still accepting the connection.
    pub fn settle(&self) {
        if self.is_client() {
            std::thread::sleep(std::time::Duration::from_millis(50));
        }
    }

    /// Room for all sends, and for one receive on each queue pair.
    pub fn capacity(&self, game: Game) -> u32 {
        self.count as u32 * (game.send_depth + 1)
    }

    pub fn connect(&mut self, qp: &QueuePairHandle) -> Result<()> {
        match &mut self.way {
            Way::Server(listener, first) => {
                let request = first.take().map_or_else(|| listener.next(None), Ok)?;
                request.accept(qp, &self.target.to_bytes())?;
            }
            Way::Client(address, first) => {
                let route = first.take().map_or_else(|| cm::resolve(*address), Ok)?;
                let connection = route.connect(qp, b"")?;
                self.target =
                    RemoteRegion::from_bytes(&connection.private_data()[..RemoteRegion::LEN])?;
            }
        }
        Ok(())
    }
}
