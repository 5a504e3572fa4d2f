//! A queue pair's way into the error state, and out of it.
#![allow(unsafe_code)]

use super::{Cause, Diagnosis, Failures, Link, QueuePairHandle, Tracked};
use crate::raw::Failure;
use crate::{AckTimeout, Features, PortState, QpAttributes, QpState, Result};
use std::sync::Arc;

impl QueuePairHandle {
    /// Moves to the error state, so that all outstanding work completes as flushed.
    pub fn abort(&self) -> Result<()> {
        self.modify(&to_state(QpState::ERR))
    }

    /// Expands the failure of one of its raw requests. Of those that it is given, it remembers the
    /// first that is no flush. The safe level's errors come expanded.
    pub fn explain(&self, failure: Failure) -> Diagnosis {
        let Ok(tracked) = self.lock("explain") else {
            return Failures::default().diagnose(failure.status);
        };
        // The safe level's poller would take a link for proof that the queue pair has failed.
        if !self.is_safe_level() {
            self.0.failures.note_request(None, failure.status);
            self.note_link(&tracked);
        }
        self.0.failures.diagnose(failure.status)
    }

    /// Stops further posts after a failure, and flushes what was posted since the device failed it.
    #[cold]
    pub(crate) fn fail(&self) {
        let Ok(mut tracked) = self.lock("modify_qp") else { return };
        // If the device cannot be told either, the work comes back when the queue pair closes.
        let _ = self.enter_error(&mut tracked);
    }

    /// Like [`fail`](Self::fail), for a cause that no completion shows.
    #[cold]
    pub(crate) fn fail_because(&self, cause: Cause) {
        if self.0.gate.check_process("modify_qp").is_ok() {
            self.0.failures.note(cause);
            self.fail();
        }
    }

    /// Acts on news of a failure that may be from before a reset, and says whether it still holds.
    pub(crate) fn fail_if_still_failed(&self, cause: Option<Cause>) -> bool {
        let Ok(mut tracked) = self.lock("modify_qp") else { return false };
        let state = || self.provider().query().map(|attributes| attributes.state);
        // siw, which has no reset, still says RTS after it has failed to transmit.
        let holds = !self.pd().context().has(Features::RESET)
            || matches!(state(), Ok(None | Some(QpState::ERR)));
        if holds {
            cause.into_iter().for_each(|cause| self.0.failures.note(cause));
            let _ = self.enter_error(&mut tracked);
        }
        holds
    }

    /// Fails it for the end of a connection, unless a reset has parted the two. `is_ours` runs under
    /// the lock that a reset needs.
    pub(crate) fn fail_disconnected(&self, is_ours: impl FnOnce() -> bool) {
        if let Some(mut tracked) = self.lock("modify_qp").ok().filter(|_| is_ours()) {
            self.0.failures.note(Cause::Disconnected);
            let _ = self.enter_error(&mut tracked);
        }
    }

    pub(super) fn enter_error(&self, tracked: &mut Tracked) -> Result<()> {
        // First, so that no receive slips in behind the device's flush.
        self.enter(tracked, QpState::ERR);
        let moved = self.provider().modify(&to_state(QpState::ERR));
        // Last, as a poller that sees the link takes the move for done.
        self.note_link(tracked);
        self.0.failures.wake();
        moved?;
        if let Some(in_flight) = self.0.in_flight.get()
            && self.pd().context().has(Features::ERROR_IS_FINAL)
            && !self.pd().context().has(Features::RESET)
        {
            // SAFETY: that is what the feature promises, and there is no way out of the state.
            unsafe { in_flight.flush_stranded() };
        }
        Ok(())
    }

    /// Takes an idle safe-level queue pair through RESET to where it was when it was built.
    pub(crate) fn start_over(&self) -> Result<()> {
        let options = self.connect_options()?;
        self.release_connection()?;
        let mut tracked = self.lock("reset")?;
        if self.has_shared_recv_queue() {
            // RESET alone would drop a shared receive that holds half a message.
            self.enter_error(&mut tracked)?;
        }
        self.provider().modify(&to_state(QpState::RESET))?;
        self.forget(&mut tracked);
        self.init_locked(&mut tracked, &options)
    }

    /// Follows the device to RESET, which keeps only the multicast groups.
    pub(super) fn forget(&self, tracked: &mut Tracked) {
        *tracked = Tracked { groups: std::mem::take(&mut tracked.groups), ..Tracked::default() };
        self.0.failures.clear();
        self.enter(tracked, QpState::RESET);
    }

    pub(crate) fn failures(&self) -> &Arc<Failures> {
        &self.0.failures
    }

    fn note_link(&self, tracked: &Tracked) {
        let (context, set) = (self.pd().context(), &tracked.attributes);
        let path = set.path.unwrap_or_default();
        // On RoCE the kernel replaces the hop limit with that of its route.
        let route_in_use = || self.provider().query().ok()?.path?.route;
        self.0.failures.note_link(|| Link {
            qp_type: self.qp_type(),
            qp_number: self.number(),
            peer_qp_number: set.dest_qp_number.unwrap_or(0),
            gid: tracked.source_gid,
            peer_gid: path.route.map(|route| route.dest_gid).unwrap_or_default(),
            peer_lid: path.dest_lid,
            mtu: set.path_mtu.unwrap_or_default(),
            hop_limit: route_in_use().or(path.route).map_or(0, |route| route.hop_limit),
            ack_timeout: set.ack_timeout.unwrap_or(AckTimeout::NEVER),
            retries: set.retries.unwrap_or(0),
            rnr_retries: set.rnr_retries.unwrap_or(0),
            is_port_down: (context.query_port(tracked.port))
                .is_ok_and(|port| port.state == PortState::DOWN),
            transport: context.device().transport(),
            provider: context.device().provider(),
        });
    }
}

pub(crate) fn to_state(state: QpState) -> QpAttributes {
    QpAttributes { state: Some(state), ..QpAttributes::default() }
}
