#![allow(unsafe_code)]

use super::{CompletionQueueHandle, RecvQueue, SendQueue, SendRequest, Sge};
use crate::contract::QpRequest;
use crate::limits::at_most;
use crate::{Error, PostError, ProtectionDomain, QueueLimits, QueuePairHandle, Result};
use std::ops::Deref;

/// A send queue and a receive queue. It derefs to its [handle](QueuePairHandle), which connects,
/// modifies and queries it.
#[derive(Debug)]
pub struct QueuePair {
    /// The send queue. Move it out to post from another thread.
    pub send: SendQueue,
    /// The receive queue.
    pub recv: RecvQueue,
}

impl QueuePair {
    /// Makes a reliable connected queue pair in the RESET state, with at least these limits.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_rc(
        pd: &ProtectionDomain,
        send_cq: &CompletionQueueHandle,
        recv_cq: &CompletionQueueHandle,
        limits: QueueLimits,
    ) -> Result<Self> {
        Self::create(pd, [send_cq, recv_cq], limits, true)
    }

    /// With `use_surplus`, posts may use what the device grants beyond `limits`.
    pub(crate) fn create(
        pd: &ProtectionDomain,
        [send_cq, recv_cq]: [&CompletionQueueHandle; 2],
        mut limits: QueueLimits,
        use_surplus: bool,
    ) -> Result<Self> {
        const VERB: &str = "create_qp";
        let context = pd.context();
        context.check_owns(VERB, "send completion queue", send_cq.context())?;
        context.check_owns(VERB, "receive completion queue", recv_cq.context())?;
        let depth = ("the device's max_qp_wr", context.attributes().max_qp_wr);
        let pieces = ("the device's max_sge", context.attributes().max_sge);
        let inline = ("the device's max_inline_data", context.capabilities().max_inline_data);
        at_most(VERB, ("send_depth", limits.send_depth), depth)?;
        at_most(VERB, ("recv_depth", limits.recv_depth), depth)?;
        at_most(VERB, ("send_pieces", limits.send_pieces), pieces)?;
        at_most(VERB, ("recv_pieces", limits.recv_pieces), pieces)?;
        at_most(VERB, ("inline_bytes", limits.inline_bytes), inline)?;
        limits.send_pieces = limits.send_pieces.max(1);
        limits.recv_pieces = limits.recv_pieces.max(1);

        let max_message = context.max_message()?;
        let request = QpRequest {
            send_cq: send_cq.provider(),
            recv_cq: recv_cq.provider(),
            limits,
            qp_type: crate::contract::QpType::RC,
            token: 0,
            srq: None,
        };
        let new = pd.provider().create_qp(&request)?;
        let cqs = [send_cq.clone(), recv_cq.clone()];
        let limits = if use_surplus { new.limits } else { limits };
        let handle = QueuePairHandle::new(new.control, new.number, limits, pd, cqs)?;
        Ok(Self {
            send: SendQueue::new(new.send, handle.clone(), max_message),
            recv: RecvQueue::new(new.recv.expect("it has no shared queue"), handle),
        })
    }

    /// See [`SendQueue::post`].
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(always)]
    pub unsafe fn post_send(&mut self, request: SendRequest<'_>) -> Result<(), PostError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.send.post(request) }
    }

    /// See [`RecvQueue::post`].
    ///
    /// # Safety
    ///
    /// As there.
    #[inline(always)]
    pub unsafe fn post_recv(&mut self, id: u64, pieces: &[Sge]) -> Result<(), PostError> {
        // SAFETY: the caller's contract is passed on unchanged.
        unsafe { self.recv.post(id, pieces) }
    }

    /// A handle to keep or to send to another thread.
    pub fn handle(&self) -> QueuePairHandle {
        self.send.handle().clone()
    }
}

impl Deref for QueuePair {
    type Target = QueuePairHandle;

    fn deref(&self) -> &QueuePairHandle {
        self.send.handle()
    }
}

/// A batch that was not posted whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{error} ({accepted} requests were posted)")]
#[doc(alias = "bad_wr")]
pub struct BatchError {
    /// How many requests, from the first, were posted.
    pub accepted: usize,
    /// Why the next one was not.
    pub error: PostError,
}

impl From<BatchError> for Error {
    fn from(batch: BatchError) -> Self {
        let error = Self::from(batch.error);
        error.context(format_args!("the batch stopped after {} requests", batch.accepted))
    }
}

/// Stages requests until one is refused, then submits those that were staged.
#[inline(always)]
pub(super) fn post_batch<Q, R>(
    queue: &mut Q,
    requests: impl IntoIterator<Item = R>,
    mut stage: impl FnMut(&mut Q, R) -> Result<(), PostError>,
    submit: impl FnOnce(&mut Q) -> Result<(), PostError>,
) -> Result<(), BatchError> {
    let mut accepted = 0;
    let mut outcome = Ok(());
    for request in requests {
        outcome = stage(queue, request);
        if outcome.is_err() {
            break;
        }
        accepted += 1;
    }
    if accepted > 0 {
        outcome = submit(queue).and(outcome);
    }
    outcome.map_err(|error| BatchError { accepted, error })
}
