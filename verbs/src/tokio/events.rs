use crate::{Context, Error, Event, Result};
use std::os::fd::OwnedFd;
use tokio::io::unix::AsyncFd;

/// A device's [events](Context::try_event). Each goes to one caller.
#[derive(Debug)]
pub struct Events {
    fd: AsyncFd<OwnedFd>,
    context: Context,
}

impl Events {
    /// Watches `context` on the current runtime.
    pub fn new(context: &Context) -> Result<Self> {
        Ok(Self { fd: super::watch("events", context.event_fd()?)?, context: context.clone() })
    }

    /// The next event.
    pub async fn next(&self) -> Result<Event> {
        loop {
            let ready = self.fd.readable().await;
            let mut ready = ready.map_err(|cause| Error::os("get_async_event", cause))?;
            match self.context.try_event()? {
                Some(event) => return Ok(event),
                None => ready.clear_ready(),
            }
        }
    }
}
