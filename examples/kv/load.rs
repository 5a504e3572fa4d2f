//! Many clients, to try the server with.

use crate::client::{Client, Session};
use anyhow::{Result, ensure};
use tokio::task::JoinSet;

const ROUNDS: u8 = 10;

/// Holds `clients` connections at once. Each updates its own key and reads its neighbour's.
pub async fn crowd(address: &str, clients: u16) -> Result<()> {
    let session = Session::new(address, clients).await?;
    let mut connected = Vec::new();
    for _ in 0..clients {
        connected.push(session.connect().await?);
    }
    println!("{clients} clients are connected");
    let work = |(key, client)| update_and_read(client, key, (key + 1) % clients);
    let tasks: JoinSet<_> = (0..clients).zip(connected).map(work).collect();
    let finished = tasks.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    println!("{} clients made {ROUNDS} updates each", finished.len());
    Ok(())
}

async fn update_and_read(client: Client, key: u16, neighbour: u16) -> Result<Client> {
    for round in 1..=ROUNDS {
        let value = vec![round; 5 * usize::from(round)];
        client.put(key, &value).await?;
        ensure!(client.get(key).await? == value, "key {key} does not hold what was put");
        let other = client.get(neighbour).await?;
        ensure!(
            other.iter().all(|byte| other.len() == 5 * usize::from(*byte)),
            "key {neighbour} is torn"
        );
    }
    Ok(client)
}

/// Connects `clients` times, and each time leaves without waiting for the answer.
pub async fn vanish(address: &str, clients: u32) -> Result<()> {
    // A closed queue pair keeps its share of the completion queue until its receive is back.
    let session = Session::new(address, 16).await?;
    for _ in 0..clients {
        session.connect().await?.start_put(u16::MAX, b"gone").await?;
    }
    println!("{clients} clients came and went");
    Ok(())
}
