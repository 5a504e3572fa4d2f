//! An id's queue pair and shared receive queue, and the completion queues that it makes for them.

use super::Id;
use crate::abi::{self, QpInitAttr, QpInitAttrEx};
use crate::boundary::{invalid, zero_or_minus_one};
use crate::object::{Handle, field};
use crate::verbs::{Channel, ContextHandle, Cq, Pd, channel, cq, qp, srq};
use rdma_verbs::{QpState, Result};
use std::ffi::c_int;

type OwnCq = (Option<Handle<Channel>>, Option<Handle<Cq>>);

impl Id {
    pub(super) fn context(&self, verb: &'static str) -> Result<ContextHandle> {
        let message = "the id has no device yet; bind or resolve an address first";
        field!(self, verbs).ok_or_else(|| invalid(verb, message))
    }

    /// The program's protection domain, or else the device's default one.
    fn domain(&self, verb: &'static str, given: Option<Handle<Pd>>) -> Result<Handle<Pd>> {
        let context = self.context(verb)?;
        let pd = given.or(field!(self, pd)).filter(|pd| pd.context == context);
        pd.ok_or_else(|| invalid(verb, "pd is not of the id's own context, which is `id->verbs`"))
    }

    pub(super) fn create_qp(id: Handle<Self>, init: &mut QpInitAttrEx) -> Result<()> {
        const VERB: &str = "create_qp";
        if field!(id, qp).is_some() {
            return Err(invalid(VERB, "the id has a queue pair already"));
        }
        let pd =
            id.domain(VERB, init.pd.filter(|_| init.comp_mask & abi::IBV_QP_INIT_ATTR_PD != 0))?;
        let mut full = QpInitAttrEx { pd: Some(pd), srq: init.srq.or(field!(id, srq)), ..*init };
        full.comp_mask |= abi::IBV_QP_INIT_ATTR_PD;
        let mut build = || {
            if full.send_cq.is_none() {
                let (channel, cq) = own_cq(id, pd.context, full.cap.max_send_wr)?;
                field!(id, send_cq_channel = channel);
                field!(id, send_cq = cq);
                full.send_cq = cq;
            }
            if full.recv_cq.is_none() {
                let depth = full.srq.map_or(full.cap.max_recv_wr, |srq| srq.raw.depth());
                let (channel, cq) = own_cq(id, pd.context, depth)?;
                field!(id, recv_cq_channel = channel);
                field!(id, recv_cq = cq);
                full.recv_cq = cq;
            }
            let qp = qp::create(pd.context, &mut full)?;
            field!(id, qp = Some(qp));
            qp.modify(&id.raw.init_qp_attr(QpState::INIT)?)
        };
        build().inspect_err(|_| drop(id.destroy_qp()))?;
        field!(id, pd = Some(pd));
        *init = full;
        Ok(())
    }

    pub(super) fn destroy_qp(&self) -> Result<()> {
        field!(self, qp).map_or(Ok(()), |qp| qp.destroy("destroy_qp"))?;
        field!(self, qp = None);
        let own = [
            (field!(self, send_cq_channel), field!(self, send_cq)),
            (field!(self, recv_cq_channel), field!(self, recv_cq)),
        ];
        field!(self, send_cq_channel = None);
        field!(self, send_cq = None);
        field!(self, recv_cq_channel = None);
        field!(self, recv_cq = None);
        own.into_iter().try_for_each(destroy_own_cq)
    }

    pub(super) fn destroy_srq(&self) -> Result<()> {
        field!(self, srq).map_or(Ok(()), |srq| srq.destroy("destroy_srq"))?;
        field!(self, srq = None);
        Ok(())
    }
}

/// The header's `rdma_get_send_comp` expects the id as the queue's context.
fn own_cq(id: Handle<Id>, context: ContextHandle, depth: u32) -> Result<OwnCq> {
    let channel = Some(channel::create(context)?);
    let cq = cq::create(context, depth.max(1), id.as_ptr().cast(), channel, 0);
    Ok((channel, Some(cq.inspect_err(|_| drop(destroy_own_cq((channel, None))))?)))
}

fn destroy_own_cq((channel, cq): OwnCq) -> Result<()> {
    cq.map_or(Ok(()), |cq| cq.destroy("destroy_cq"))?;
    channel.map_or(Ok(()), |channel| channel.destroy("destroy_comp_channel"))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_qp_ex")]
extern "C" fn create_qp_ex(id: Handle<Id>, init: &mut QpInitAttrEx) -> c_int {
    zero_or_minus_one(|| Id::create_qp(id, init))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_qp")]
pub(super) extern "C" fn create_qp(
    id: Handle<Id>,
    pd: Option<Handle<Pd>>,
    init: &mut QpInitAttr,
) -> c_int {
    let mut extended = qp::extend(init, pd);
    let outcome = create_qp_ex(id, &mut extended);
    let QpInitAttrEx { send_cq, recv_cq, srq, cap, .. } = extended;
    *init = QpInitAttr { send_cq, recv_cq, srq, cap, ..*init };
    outcome
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_destroy_qp")]
extern "C" fn destroy_qp(id: Handle<Id>) {
    zero_or_minus_one(|| id.destroy_qp());
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_srq_ex")]
extern "C" fn create_srq_ex(id: Handle<Id>, init: &mut abi::SrqInitAttrEx) -> c_int {
    zero_or_minus_one(|| {
        let given = init.pd.filter(|_| init.comp_mask & abi::IBV_SRQ_INIT_ATTR_PD != 0);
        init.pd = Some(id.domain("create_srq", given)?);
        init.comp_mask |= abi::IBV_SRQ_INIT_ATTR_PD;
        field!(id, srq = Some(srq::create_extended(init)?));
        field!(id, pd = init.pd);
        Ok(())
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_srq")]
extern "C" fn create_srq(
    id: Handle<Id>,
    pd: Option<Handle<Pd>>,
    init: &mut abi::SrqInitAttr,
) -> c_int {
    let (abi::SrqInitAttr { srq_context, attr }, comp_mask) = (*init, abi::IBV_SRQ_INIT_ATTR_PD);
    let mut extended =
        abi::SrqInitAttrEx { srq_context, attr, comp_mask, pd, ..Default::default() };
    let outcome = create_srq_ex(id, &mut extended);
    init.attr = extended.attr;
    outcome
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_destroy_srq")]
extern "C" fn destroy_srq(id: Handle<Id>) {
    zero_or_minus_one(|| id.destroy_srq());
}
