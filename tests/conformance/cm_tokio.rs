//! Connection management as futures, and dropping those.

use crate::cm_ends::*;
use rdma_verbs::tokio::cm::{self, Connection, Listener};
use rdma_verbs::{Device, ErrorKind, QpState};
use rdma_verbs_tests::*;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub fn add(suite: &mut Suite) {
    cases!(suite: one_thread_serves_both_ends_of_many, dropped_futures_lose_nothing);
}

/// With one thread for both ends, any wait that blocked it would never end.
fn on_one_thread(body: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { timeout(4 * PATIENCE, body).await? })
}

async fn dial(address: SocketAddr, name: u8) -> Result<(Side, Connection)> {
    let route = cm::resolve(address).await?;
    let side = Side::new(route.context())?;
    let qp = side.qp.handle();
    Ok((side, route.connect(&qp, &[name]).await?))
}

/// Sends the client's name back.
async fn answer(request: cm::Request) -> Result<(Side, Connection)> {
    let (side, name) = (Side::new(request.context())?, request.private_data()[0]);
    let qp = side.qp.handle();
    Ok((side, request.accept(&qp, &[name]).await?))
}

/// Drops a future when it has been pending `times` times, unless it ends first.
async fn cut_short<T>(mut times: usize, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    poll_fn(|task| match future.as_mut().poll(task) {
        Poll::Ready(result) => Poll::Ready(Some(result)),
        Poll::Pending => {
            times -= 1;
            if times == 0 { Poll::Ready(None) } else { Poll::Pending }
        }
    })
    .await
}

fn one_thread_serves_both_ends_of_many(device: &Device) -> Result<()> {
    on_one_thread(async {
        let listener = Arc::new(Listener::bind(ipv4_of(device)?).await?);
        let mut tasks = JoinSet::<Result<()>>::new();
        for name in 1..=if is_shm(device) { 40 } else { 4 } {
            let (listener, address) = (listener.clone(), listener.local_addr());
            tasks.spawn(async move {
                let (_side, connection) = answer(listener.next().await?).await?;
                Ok(connection.established().await?)
            });
            tasks.spawn(async move {
                let (mut side, connection) = dial(address, name).await?;
                assert_eq!(connection.private_data()[0], name);
                connection.closed().await;
                side.expect_flush()
            });
        }
        tasks.join_all().await.into_iter().collect()
    })
}

fn dropped_futures_lose_nothing(device: &Device) -> Result<()> {
    on_one_thread(async {
        let listener = Listener::bind(ipv4_of(device)?).await?;
        let address = listener.local_addr();
        assert!(cut_short(1, listener.next()).await.is_none());
        cut_short(1, cm::resolve(address)).await.transpose()?;

        // A connect that is dropped flushes, and its request is closed when it is accepted.
        let route = cm::resolve(address).await?;
        let mut client = Side::new(route.context())?;
        let request = tokio::select! {
            outcome = route.connect(&client.qp, &[1]) => panic!("nobody answered, yet {outcome:?}"),
            request = listener.next() => request?,
        };
        client.expect_flush()?;
        answer(request).await?.1.closed().await;

        // An accept that is dropped leaves neither end waiting.
        let (client, request) = (tokio::spawn(dial(address, 2)), listener.next().await?);
        let server = Side::new(request.context())?;
        let finished = cut_short(1, request.accept(&server.qp, b"")).await;
        finished.transpose()?.inspect(|connection| connection.disconnect());
        assert_eq!(server.qp.state()?, QpState::ERR);
        match client.await? {
            Ok((_side, connection)) => connection.closed().await,
            Err(error) => {
                assert_eq!(error.downcast::<cm::ConnectError>()?.kind(), ErrorKind::Refused)
            }
        }

        // However often the wait for it is dropped, the request comes.
        let client = tokio::spawn(dial(address, 3));
        let request = loop {
            match cut_short(1, listener.next()).await {
                Some(request) => break request?,
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        };
        let ((mut server, far), (mut client, near)) = (answer(request).await?, client.await??);
        assert!(cut_short(1, far.closed()).await.is_none());
        client.talk_with(&mut server)?;
        near.disconnect();
        far.closed().await;
        Ok(())
    })
}
