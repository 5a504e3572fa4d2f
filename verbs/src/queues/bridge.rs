//! What the futures need to know of the queues, beyond their public methods.

use super::service::Service;
use super::slots::QueueId;
use crate::{
    CompletionError, CompletionQueueHandle, PostError, RecvQueue, Request, SendQueue,
    SharedRecvQueue,
};

macro_rules! routing {
    ($($queue:ident: $($slots:ident).+;)*) => {$(
        impl<T: Service> $queue<T> {
            pub(crate) fn queue_id(&self) -> QueueId {
                self.$($slots).+.table().queue
            }

            pub(crate) fn completes_on(&self, cq: &CompletionQueueHandle) -> bool {
                self.$($slots).+.table()._room.is_from(&cq.ledger)
            }
        }
    )*};
}

routing! {
    SendQueue: slots;
    RecvQueue: receiver.slots;
    SharedRecvQueue: receiver.slots;
}

macro_rules! receiving {
    ($($queue:ident),*) => {$(
        impl<T: Service> $queue<T> {
            pub(crate) fn has_room(&mut self) -> bool {
                self.receiver.has_room()
            }

            /// Why it takes no receive, however much room it has.
            pub(crate) fn refusal(&self) -> Option<PostError> {
                let rules = &self.receiver.raw.rules;
                let is_hopeless = |error: &PostError| !matches!(error, PostError::QueueFull { depth: 1.. });
                rules.check(0, 0).err().or(Some(rules.full()).filter(is_hopeless))
            }
        }
    )*};
}

receiving!(RecvQueue, SharedRecvQueue);

impl<T: Service> SendQueue<T> {
    pub(crate) fn has_room(&self, slots: usize) -> bool {
        self.slots.vacancies(slots) == slots
    }
}

impl<K, M> Request<K, M> {
    pub(crate) fn into_memory(self) -> M {
        self.memory
    }
}

impl CompletionError {
    /// The same failure, of an operation that had `segments` more before these.
    pub(crate) fn after(mut self, segments: usize) -> Self {
        self.confirmed = u32::try_from(self.confirmed() + segments).unwrap_or(u32::MAX);
        self
    }
}
