use crate::table;
use anyhow::Result;
use rdma_verbs::tokio::{CompletionQueue, RecvQueue, cm};
use rdma_verbs::{Access, Completion, Context, QueuePairBuilder, Region};
use std::collections::HashMap;
use std::collections::hash_map::Entry;

const MOST_CLIENTS: u32 = 4096;
/// Each client has one request at a time, so none finds the shared queue empty.
const RECEIVES: u32 = MOST_CLIENTS;

/// What the clients of one device share.
struct Shard {
    cq: CompletionQueue,
    builder: QueuePairBuilder,
    table: Region,
}

pub async fn serve(address: &str) -> Result<()> {
    let listener = cm::Listener::bind(address).await?;
    println!("listening on {}", listener.local_addr());
    let mut shards = HashMap::<String, Shard>::new();
    loop {
        let request = listener.next().await?;
        if !request.private_data().starts_with(table::GREETING) {
            continue; // dropping a request rejects it
        }
        let known_table = shards.values().next().map(|shard| shard.table.clone());
        let shard = match shards.entry(request.device().name().into()) {
            Entry::Occupied(shard) => shard.into_mut(),
            Entry::Vacant(place) => place.insert(Shard::new(request.context(), known_table)?),
        };
        match shard.builder.build().and_then(|qp| shard.cq.queue_pair(qp)) {
            Ok(qp) => {
                let descriptor = shard.table.remote()?.to_bytes();
                // The task owns the queue pair, so however the client leaves, all of it is freed.
                tokio::spawn(async move {
                    if let Ok(connection) = request.accept(&qp, &descriptor).await {
                        connection.closed().await;
                    }
                });
            }
            Err(error) => eprintln!("{}: {error}", request.peer_addr()),
        }
    }
}

impl Shard {
    fn new(context: &Context, known_table: Option<Region>) -> Result<Self> {
        let pd = context.alloc_pd()?;
        let table = match known_table {
            Some(table) => table.register_with(&pd, Access::REMOTE_READ)?,
            None => pd.region(table::KEYS * table::SLOT, Access::REMOTE_READ)?,
        };
        let cq = CompletionQueue::new(context.create_cq(RECEIVES + MOST_CLIENTS)?)?;
        let srq = pd.shared_recv_queue(&cq, RECEIVES)?;
        let builder = pd.rc_queue_pair(&cq).shared_recv_queue(&srq).send_depth(1);
        let requests = cq.shared_recv_queue(srq)?;
        requests.supply(&pd.buffer_pool(RECEIVES as usize + 1, table::REQUEST)?.into())?;
        tokio::spawn(take_requests(requests, cq.clone(), table.clone()));
        Ok(Self { cq, builder, table })
    }
}

async fn take_requests(requests: RecvQueue, cq: CompletionQueue, table: Region) {
    loop {
        match requests.next().await {
            Ok(request) => answer(&request, &cq, &table),
            Err(error) => return eprintln!("{error}"),
        }
    }
}

fn answer(request: &Completion, cq: &CompletionQueue, table: &Region) {
    // A failed receive has no bytes, and a client that has left has no queue.
    let update = table::parse_request(request.bytes());
    let is_stored = update.is_some_and(|(key, slot)| table.write(table::offset(key), slot).is_ok());
    if let Some(client) = cq.find_send_queue(request.queue_pair()) {
        // A task of its own, so that a slow client holds up no other.
        tokio::spawn(async move {
            if is_stored { client.send(()).await.map(drop) } else { client.abort() }
        });
    }
}
