#![allow(unsafe_code)]

use super::{CompletionQueueHandle, RecvQueue, SendQueue, SendRequest, Sge, SharedRecvQueueHandle};
use crate::contract::QpRequest;
use crate::control::{Parts, fresh_id};
use crate::limits::{at_most, invalid};
use crate::{
    Context, Error, Features, PostError, ProtectionDomain, QpType, QueueLimits, QueuePairHandle,
    QueuePairId, Result,
};
use std::ops::Deref;

/// What kind of queue pair to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_init_attr")]
pub struct QpOptions {
    /// The service.
    pub qp_type: QpType,
    /// The least that its queues must take.
    pub limits: QueueLimits,
    /// Where it takes its receives from. With one, the receive limits do not count.
    pub srq: Option<SharedRecvQueueHandle>,
}

impl QpOptions {
    /// A queue pair with a receive queue of its own.
    pub fn new(qp_type: QpType, limits: QueueLimits) -> Self {
        Self { qp_type, limits, srq: None }
    }

    /// The limits to ask the device for.
    fn check(&self, context: &Context) -> Result<QueueLimits> {
        match self.qp_type {
            QpType::RC => {}
            QpType::UC => context.require(VERB, Features::UNRELIABLE_CONNECTED)?,
            QpType::UD => context.require(VERB, Features::DATAGRAMS)?,
            other => {
                return Err(invalid(
                    VERB,
                    format_args!("qp_type is {other:?}, but must be RC, UC or UD"),
                ));
            }
        }
        let mut limits = self.limits;
        if let Some(srq) = &self.srq {
            context.check_owns(VERB, "shared receive queue", srq.pd().context())?;
            (limits.recv_depth, limits.recv_pieces) = (0, 0);
        }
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
        Ok(limits)
    }
}

const VERB: &str = "create_qp";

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
    /// Makes a queue pair in the RESET state.
    #[doc(alias = "ibv_create_qp")]
    pub fn create(
        pd: &ProtectionDomain,
        send_cq: &CompletionQueueHandle,
        recv_cq: &CompletionQueueHandle,
        options: &QpOptions,
    ) -> Result<Self> {
        Self::create_showing(pd, [send_cq, recv_cq], options, |_, granted| granted)
    }

    /// Makes a reliable connected queue pair in the RESET state, with at least these limits.
    pub fn create_rc(
        pd: &ProtectionDomain,
        send_cq: &CompletionQueueHandle,
        recv_cq: &CompletionQueueHandle,
        limits: QueueLimits,
    ) -> Result<Self> {
        Self::create(pd, send_cq, recv_cq, &QpOptions::new(QpType::RC, limits))
    }

    /// `shown` picks the limits that posts may use, from those that were asked for and granted.
    pub(crate) fn create_showing(
        pd: &ProtectionDomain,
        [send_cq, recv_cq]: [&CompletionQueueHandle; 2],
        options: &QpOptions,
        shown: impl FnOnce(QueueLimits, QueueLimits) -> QueueLimits,
    ) -> Result<Self> {
        let (context, qp_type) = (pd.context(), options.qp_type);
        context.check_owns(VERB, "send completion queue", send_cq.context())?;
        context.check_owns(VERB, "receive completion queue", recv_cq.context())?;
        let limits = options.check(context)?;
        let max_message = match qp_type {
            QpType::UD => context.max_datagram()?,
            _ => context.max_message()?,
        };
        let id = QueuePairId(fresh_id());
        let new = pd.provider().create_qp(&QpRequest {
            qp_type,
            token: id.0,
            srq: options.srq.as_ref().map(SharedRecvQueueHandle::provider),
            send_cq: send_cq.provider(),
            recv_cq: recv_cq.provider(),
            limits,
        })?;
        let parts = Parts {
            id,
            number: new.number,
            qp_type,
            limits: shown(limits, new.limits),
            srq: options.srq.clone(),
            pd: pd.clone(),
            _cqs: [send_cq.clone(), recv_cq.clone()],
        };
        let handle = QueuePairHandle::new(new.control, parts)?;
        Ok(Self {
            send: SendQueue::new(new.send, handle.clone(), max_message),
            recv: RecvQueue::new(new.recv, handle),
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

/// A failed post.
pub(super) struct Shortfall {
    pub(super) error: PostError,
    /// The last requests, which the device did not take.
    refused: usize,
}

impl Shortfall {
    #[inline(always)]
    pub(super) fn new(
        refused: usize,
        errno: i32,
        full: PostError,
        doorbell_failed: impl FnOnce() -> PostError,
    ) -> Self {
        let error = match (refused, errno) {
            (0, _) => doorbell_failed(),
            (_, libc::ENOMEM) => full,
            _ => PostError::Library { errno },
        };
        Self { error, refused }
    }
}

/// Stages requests until one is refused, then submits those that were staged.
#[inline(always)]
pub(super) fn post_batch<Q, R>(
    queue: &mut Q,
    requests: impl IntoIterator<Item = R>,
    mut stage: impl FnMut(&mut Q, R) -> Result<(), PostError>,
    submit: impl FnOnce(&mut Q) -> Result<(), Shortfall>,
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
    if accepted > 0
        && let Err(Shortfall { error, refused }) = submit(queue)
    {
        (outcome, accepted) = (Err(error), accepted - refused);
    }
    outcome.map_err(|error| BatchError { accepted, error })
}
