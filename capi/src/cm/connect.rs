//! The handshake, and the steps of an id's queue pair in it.

use super::Id;
use super::events::complete;
use crate::abi::{self, ConnParam};
use crate::boundary::{array, invalid, narrow, zero_or_minus_one};
use crate::object::{Handle, field};
use rdma_verbs::raw::cm::Parameters;
use rdma_verbs::{QpAttributes, QpState, Result, Transport};
use rdma_verbs_providers::c_attributes;
use std::ffi::c_int;
use std::mem::MaybeUninit;

/// A depth that stands for as much as is possible.
const MOST: u8 = abi::RDMA_MAX_RESP_RES as u8;

impl Id {
    /// What the program offers. `None` is the most, with unending retries.
    ///
    /// # Safety
    ///
    /// The private data is as long as it says.
    unsafe fn terms(&self, verb: &'static str, given: Option<&ConnParam>) -> Result<Parameters> {
        let given = given.copied().unwrap_or(ConnParam {
            responder_resources: MOST,
            initiator_depth: MOST,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        });
        let (context, qp) = (self.context(verb)?, field!(self, qp));
        let limits = context.raw.attributes();
        let request = self.state.lock().request.clone();
        let depth = |name, asked: u8, limit: u32, allowed: fn(&Parameters) -> u8| match asked {
            MOST => Ok(limit.min(request.as_ref().map_or(MOST, allowed).into()) as u8),
            _ if u32::from(asked) <= limit => Ok(asked),
            _ => Err(invalid(
                verb,
                format_args!("{name} is {asked}, but the device's limit is {limit}"),
            )),
        };
        Ok(Parameters {
            // SAFETY: the caller vouches for it.
            private_data: unsafe { private_data(given.private_data, given.private_data_len) }
                .into(),
            qp_number: qp.map_or(given.qp_num, |qp| field!(qp, qp_base.qp_num)),
            initiator_depth: depth(
                "initiator_depth",
                given.initiator_depth,
                limits.max_qp_init_rd_atom,
                |most| most.initiator_depth,
            )?,
            responder_depth: depth(
                "responder_resources",
                given.responder_resources,
                limits.max_qp_rd_atom,
                |most| most.responder_depth,
            )?,
            retries: given.retry_count,
            rnr_retries: given.rnr_retry_count,
            flow_control: given.flow_control != 0,
            shared_receives: qp.map_or(given.srq != 0, |qp| field!(qp, qp_base.srq).is_some()),
        })
    }

    /// Takes its queue pair, if it has one, to RTS. `ours` overrides the depths that the peer asked for.
    fn climb(&self, ours: Option<&Parameters>) -> Result<()> {
        let Some(qp) = field!(self, qp) else { return Ok(()) };
        // INIT again, as the peer's rights are known only now.
        for state in [QpState::INIT, QpState::RTR, QpState::RTS] {
            let mut step = self.raw.init_qp_attr(state)?;
            if let Some(ours) = ours {
                step.responder_depth = step.responder_depth.and(Some(ours.responder_depth));
                step.initiator_depth = step.initiator_depth.and(Some(ours.initiator_depth));
            }
            qp.modify(&step)?;
        }
        Ok(())
    }

    pub(super) fn fail_qp(&self) -> Result<()> {
        let failed = QpAttributes { state: Some(QpState::ERR), ..Default::default() };
        field!(self, qp).map_or(Ok(()), |qp| qp.modify(&failed))
    }
}

unsafe fn private_data<'a>(bytes: *const u8, length: u8) -> &'a [u8] {
    // SAFETY: the caller vouches for the length.
    if bytes.is_null() { &[] } else { unsafe { array(bytes, length.into()) } }
}

/// Answers the peer's response.
pub(super) fn confirm(id: &Id) -> Result<()> {
    id.climb(None).and_then(|()| id.raw.establish()).inspect_err(|_| drop(id.fail_qp()))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_connect")]
unsafe extern "C-unwind" fn connect(id: Handle<Id>, given: Option<&ConnParam>) -> c_int {
    // SAFETY: they are the program's parameters.
    complete(id, || id.raw.connect(&unsafe { id.terms("connect", given) }?))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_accept")]
unsafe extern "C-unwind" fn accept(id: Handle<Id>, given: Option<&ConnParam>) -> c_int {
    complete(id, || {
        // SAFETY: they are the program's parameters.
        let ours = unsafe { id.terms("accept", given) }?;
        if id.context("accept")?.raw.device().transport() != Transport::IWARP {
            id.climb(Some(&ours))?;
        }
        id.raw.accept(&ours).inspect_err(|_| drop(id.fail_qp()))
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_reject")]
unsafe extern "C" fn reject(id: Handle<Id>, bytes: *const u8, length: u8) -> c_int {
    // SAFETY: the program gives that many bytes.
    zero_or_minus_one(|| id.raw.reject(unsafe { private_data(bytes, length) }))
}

/// The peer sees an ordinary refusal.
#[unsafe(export_name = "rdma_verbs_cm_rdma_reject_ece")]
unsafe extern "C" fn reject_ece(id: Handle<Id>, bytes: *const u8, length: u8) -> c_int {
    // SAFETY: the contract is the same.
    unsafe { reject(id, bytes, length) }
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_establish")]
extern "C" fn establish(id: Handle<Id>) -> c_int {
    zero_or_minus_one(|| match field!(id, qp) {
        Some(_) => Err(invalid("establish", "an id with a queue pair establishes by itself")),
        None => id.raw.establish(),
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_disconnect")]
extern "C-unwind" fn disconnect(id: Handle<Id>) -> c_int {
    complete(id, || id.fail_qp().and_then(|()| id.raw.disconnect()))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_init_qp_attr")]
extern "C" fn init_qp_attr(
    id: Handle<Id>,
    attr: &mut abi::QpAttr,
    mask: &mut MaybeUninit<u32>,
) -> c_int {
    zero_or_minus_one(|| {
        let qp_state = attr.qp_state;
        let state = QpState(narrow("init_qp_attr", "qp_state", qp_state)?);
        let (given, bits) = c_attributes::encode(&id.raw.init_qp_attr(state)?);
        *attr = abi::QpAttr { qp_state, ..given };
        mask.write(bits);
        Ok(())
    })
}
