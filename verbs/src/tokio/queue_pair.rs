use super::{RecvQueue, SendQueue};
use crate::service::{Rc, Service};
use crate::{Completion, Result};
use std::ops::Deref;

/// A queue pair that tasks share. It derefs to its send queue, and through that to its
/// [handle](crate::QueuePairHandle). It closes when every clone of both queues has been dropped.
#[derive(Clone, Debug)]
pub struct QueuePair<T: Service = Rc> {
    /// The send queue.
    pub send: SendQueue<T>,
    /// The receive queue.
    pub recv: RecvQueue<T>,
}

impl<T: Service> QueuePair<T> {
    /// The next message. Unlike [`RecvQueue::next`], it makes a failed receive an error.
    pub async fn recv(&self) -> Result<Completion> {
        let completion = self.recv.next().await?;
        completion.result()?;
        Ok(completion)
    }
}

impl<T: Service> Deref for QueuePair<T> {
    type Target = SendQueue<T>;

    fn deref(&self) -> &SendQueue<T> {
        &self.send
    }
}
