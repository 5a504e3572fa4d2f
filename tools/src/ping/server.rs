use super::end::{End, MESSAGE_BYTES, REQUEST, decode};
use super::{Options, SIZES};
use crate::output;
use anyhow::{Context, Result, ensure};
use rdma_verbs::cm::{ListenOptions, Listener, Request};
use rdma_verbs::{Access, CompletionError, PostError, Region, Status};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

/// Each has a thread. Further ones are rejected.
const MAX_CLIENTS: usize = 256;
/// On iWARP work is flushed a moment before the end of the connection is reported.
const CLOSING: Duration = Duration::from_secs(5);

pub fn run(options: &Options) -> Result<()> {
    let mut listening = ListenOptions::default();
    listening.device = options.device.clone();
    let listener = Listener::bind_with(options.server_address(), &listening)?;
    output::status(format_args!("waiting for a client on {}", listener.local_addr()));
    options.trace(format_args!("listening on {}", listener.local_addr()))?;
    if !options.persistent {
        let request = listener.next(None)?;
        drop(listener);
        return serve(options, request);
    }
    let shared = Arc::new(options.clone());
    loop {
        let request = listener.next(None)?;
        if Arc::strong_count(&shared) <= MAX_CLIENTS {
            let (options, client) = (shared.clone(), request.peer_addr());
            let body = move || match serve(&options, request) {
                Err(error) if error.is::<output::ReaderGone>() => std::process::exit(0),
                Err(error) => output::warn(format_args!("{client}: {error:#}")),
                Ok(()) => {}
            };
            thread::Builder::new().spawn(body).context("cannot start a thread")?;
        }
    }
}

/// The client ends the exchange by leaving, at any point.
fn serve(options: &Options, request: Request) -> Result<()> {
    let (client, mut end) = (request.peer_addr(), End::new(request.context())?);
    options.trace(format_args!("{client} calls on {}", request.device().name()))?;
    // iWARP adapters fill a read's sink as if the peer wrote to it.
    let text = end.qp.pd().region(*SIZES.end(), Access::REMOTE_WRITE)?;
    let connection = request.accept(&end.qp, b"")?;
    let error = loop {
        if let Err(error) = echo(options, &mut end, &text) {
            break error;
        }
    };
    let is_flush = |failure: &CompletionError| failure.status() == Status::FLUSHED;
    let has_stopped = error.downcast_ref().is_some_and(is_flush) || error.is::<PostError>();
    if has_stopped && connection.wait_closed(CLOSING).is_ok() {
        return options.trace(format_args!("{client} has left"));
    }
    Err(error)
}

fn echo(options: &Options, end: &mut End, text: &Region) -> Result<()> {
    let source = decode(end.receive()?)?;
    let (length, most) = (source.len(), text.len());
    ensure!(length <= most as u64, "the client offers {length} bytes, but the limit is {most}");
    let text = text.slice(..length as usize)?;
    end.qp.post_read(text.clone(), source, REQUEST).map_err(|refusal| refusal.error)?;
    end.finish_request()?;
    options.show("server ping data", &text.to_vec())?;
    end.send(&[0; MESSAGE_BYTES])?;

    let sink = decode(end.receive()?)?;
    let sink = sink.slice(..length).with_context(|| {
        format!("the client offers room for {} bytes, but its text has {length}", sink.len())
    })?;
    end.qp.post_write(text, sink, REQUEST).map_err(|refusal| refusal.error)?;
    end.finish_request()?;
    options.trace(format_args!("echoed {length} bytes"))?;
    end.send(&[0; MESSAGE_BYTES])
}
