//! A key-value store on tokio. Clients send updates through the server's shared receive queue, and
//! fetch values with reads that the server never notices.
//!
//! ```sh
//! kv serve 0.0.0.0:7471
//! kv put HOST:7471 7 seven
//! kv get HOST:7471 7
//! kv crowd HOST:7471 1000    # that many connections, which update and read each other's keys
//! kv vanish HOST:7471 1000   # that many clients in a row, which leave in the middle of a request
//! ```

mod client;
mod load;
mod server;
mod table;

use anyhow::{Result, bail};
use client::Session;

// On one thread, no two updates of a slot can mix.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve", address] => server::serve(address).await,
        ["put", address, key, value] => {
            let client = Session::new(address, 1).await?.connect().await?;
            client.put(key.parse()?, value.as_bytes()).await
        }
        ["get", address, key] => {
            let client = Session::new(address, 1).await?.connect().await?;
            println!("{}", client.get(key.parse()?).await?.escape_ascii());
            Ok(())
        }
        ["crowd", address, clients] => load::crowd(address, clients.parse()?).await,
        ["vanish", address, clients] => load::vanish(address, clients.parse()?).await,
        _ => bail!("usage: kv serve|put|get|crowd|vanish ADDRESS:PORT [KEY [VALUE] | CLIENTS]"),
    }
}
