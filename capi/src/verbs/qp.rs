//! Queue pairs.

use super::ContextHandle;
use super::builder::{self, Batch};
use crate::abi::{self, *};
use crate::boundary::{guard, invalid, only_bits, unsupported, zero_or_errno};
use crate::lock::Mutex;
use crate::object::{Claim, Handle, Object, field};
use rdma_verbs::raw::{self, QpOptions, RecvQueue, SendFlags, SendOperation, SendQueue};
use rdma_verbs::{
    Access, Features, Opcode, QpAttributes, QpState, QpType, QueueLimits, QueuePairHandle, Result,
    Subject, Transport,
};
use rdma_verbs_providers::c_attributes;
use std::ffi::c_int;
use std::mem::MaybeUninit;

pub type Qp = Object<abi::Qp, QpBody>;

pub struct QpBody {
    pub(super) send: Mutex<Sender>,
    pub(super) recv: Mutex<RecvQueue>,
    pub(super) raw: QueuePairHandle,
    /// What every request has, whatever its own flags.
    always: SendFlags,
    pub(super) is_datagram: bool,
    is_extended: bool,
    _claims: Vec<Claim>,
}

pub(super) struct Sender {
    pub(super) queue: SendQueue,
    pub(super) batch: Batch,
}

const VERB: &str = "create_qp";

/// The operations that `send_ops_flags` can ask for, and what each needs of the device.
const OPERATIONS: [(u32, Features); 6] = [
    (IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ, Features::empty()),
    (IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM, Features::IMMEDIATE_DATA),
    (IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD, Features::ATOMICS),
    (IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW, Features::MEMORY_WINDOWS),
    (IBV_QP_EX_WITH_SEND_WITH_INV, Features::SEND_WITH_INVALIDATE),
    (IBV_QP_EX_WITH_ATOMIC_WRITE, Features::ATOMIC_WRITE),
];

pub fn extend(init: &QpInitAttr, pd: Option<Handle<super::Pd>>) -> QpInitAttrEx {
    let QpInitAttr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *init;
    let (comp_mask, rest) = (IBV_QP_INIT_ATTR_PD, QpInitAttrEx::default());
    QpInitAttrEx {
        qp_context,
        send_cq,
        recv_cq,
        srq,
        cap,
        qp_type,
        sq_sig_all,
        comp_mask,
        pd,
        ..rest
    }
}

fn check_extensions(context: ContextHandle, init: &QpInitAttrEx) -> Result<()> {
    let known =
        IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    only_bits(VERB, "comp_mask", init.comp_mask.into(), known)?;
    if init.comp_mask & IBV_QP_INIT_ATTR_CREATE_FLAGS != 0 {
        only_bits(VERB, "create_flags", init.create_flags.into(), 0)?;
    }
    if init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
        let features = context.raw.capabilities().features;
        let offered = OPERATIONS.iter().filter(|(_, needed)| features.contains(*needed));
        let offered = offered.map(|(bits, _)| bits).sum();
        only_bits(VERB, "send_ops_flags on this device", init.send_ops_flags, offered)?;
    }
    Ok(())
}

fn encode_limits(limits: QueueLimits) -> QpCap {
    QpCap {
        max_send_wr: limits.send_depth,
        max_recv_wr: limits.recv_depth,
        max_send_sge: limits.send_pieces,
        max_recv_sge: limits.recv_pieces,
        max_inline_data: limits.inline_bytes,
    }
}

/// Makes a queue pair, and writes what its queues really take into `init`.
pub fn create(context: ContextHandle, init: &mut QpInitAttrEx) -> Result<Handle<Qp>> {
    check_extensions(context, init)?;
    let qp_type = u8::try_from(init.qp_type).map(QpType).ok().filter(|kind| kind.name().is_some());
    let qp_type =
        qp_type.ok_or_else(|| unsupported(VERB, format_args!("qp_type {}", init.qp_type)))?;
    let pd = init.pd.filter(|_| init.comp_mask & IBV_QP_INIT_ATTR_PD != 0);
    let (Some(pd), Some(send_cq), Some(recv_cq)) = (pd, init.send_cq, init.recv_cq) else {
        return Err(invalid(VERB, "pd, send_cq or recv_cq is missing"));
    };
    let limits = QueueLimits {
        send_depth: init.cap.max_send_wr,
        recv_depth: init.cap.max_recv_wr,
        send_pieces: init.cap.max_send_sge,
        recv_pieces: init.cap.max_recv_sge,
        inline_bytes: init.cap.max_inline_data,
    };
    let mut options = QpOptions::new(qp_type, limits);
    options.srq = init.srq.map(|srq| srq.raw.clone());
    let pair = raw::QueuePair::create(&pd, &send_cq.raw, &recv_cq.raw, &options)?;
    let raw = pair.handle();
    if is_iwarp(&raw) {
        open_for_iwarp(&raw)?;
    }
    init.cap = encode_limits(raw.limits());
    let qp_base = QpBase {
        context: pd.context.as_ptr(),
        qp_context: init.qp_context,
        pd: Some(pd),
        send_cq: Some(send_cq),
        recv_cq: Some(recv_cq),
        srq: init.srq,
        qp_num: raw.number(),
        qp_type: init.qp_type,
        ..Default::default()
    };
    let claims = [pd.claim(), send_cq.claim(), recv_cq.claim()];
    let subject = Subject::QueuePair(raw.id());
    let body = QpBody {
        send: Mutex::new(Sender { queue: pair.send, batch: Batch::default() }),
        recv: Mutex::new(pair.recv),
        raw,
        always: if init.sq_sig_all != 0 { SendFlags::SIGNALED } else { SendFlags::empty() },
        is_datagram: qp_type == QpType::UD,
        is_extended: init.comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0,
        _claims: claims.into_iter().chain(init.srq.map(|srq| srq.claim())).collect(),
    };
    Ok(pd.context.adopt(Some(subject), abi::Qp { qp_base, ..builder::extended_calls() }, body))
}

fn is_iwarp(qp: &QueuePairHandle) -> bool {
    qp.pd().context().device().transport() == Transport::IWARP
}

/// An iWARP queue pair takes receives from the start, and its driver takes it to RTS unseen, maybe
/// before the program reads the event. So the driver alone says whether a send comes too early.
fn open_for_iwarp(qp: &QueuePairHandle) -> Result<()> {
    qp.modify(&QpAttributes {
        state: Some(QpState::INIT),
        port: Some(1),
        pkey_index: Some(0),
        access: Some(Access::REMOTE_READ | Access::REMOTE_WRITE),
        ..Default::default()
    })?;
    qp.note_connected(&QpAttributes { initiator_depth: Some(1), ..Default::default() })
}

impl Qp {
    /// A request's flags. Adapters ignore INLINE where there is nothing to copy.
    #[inline(always)]
    pub(super) fn flags(&self, bits: u32, operation: &SendOperation) -> SendFlags {
        let flags = SendFlags::from_bits_truncate(bits) | self.always;
        match operation.opcode() {
            Opcode::SEND | Opcode::WRITE => flags,
            _ => flags - SendFlags::INLINE,
        }
    }

    pub fn modify(&self, change: &QpAttributes) -> Result<()> {
        match change.state {
            _ if !is_iwarp(&self.raw) => self.raw.modify(change)?,
            None | Some(QpState::INIT | QpState::RTR | QpState::RTS) => {}
            // SQD is iWARP's way to close, and siw flushes everything only in the error state.
            Some(QpState::SQD) => self.raw.abort()?,
            Some(_) => self.raw.modify(change)?,
        }
        if change.state == Some(QpState::RESET) {
            for cq in
                [field!(self, qp_base.send_cq), field!(self, qp_base.recv_cq)].into_iter().flatten()
            {
                cq.poller.lock().queue.discard(self.raw.number());
            }
        }
        if let Some(state) = change.state {
            field!(self, qp_base.state = state.0.into());
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: Handle<super::Pd>, init: &mut QpInitAttr) -> Option<Handle<Qp>> {
    let mut extended = extend(init, Some(pd));
    let qp = create_qp_ex(pd.context, &mut extended);
    init.cap = extended.cap;
    qp
}

pub extern "C" fn create_qp_ex(
    context: ContextHandle,
    init: &mut QpInitAttrEx,
) -> Option<Handle<Qp>> {
    guard(|| create(context, init)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_qp_to_qp_ex(qp: Handle<Qp>) -> Option<Handle<Qp>> {
    qp.is_extended.then_some(qp)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Handle<Qp>, attr: &QpAttr, mask: u32) -> c_int {
    zero_or_errno(|| {
        // The current state is only a hint.
        let known = c_attributes::EVERY_ATTRIBUTE | abi::IBV_QP_CUR_STATE;
        only_bits("modify_qp", "attr_mask", mask.into(), known)?;
        qp.modify(&c_attributes::decode("modify_qp", attr, mask)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Handle<Qp>,
    attr: &mut MaybeUninit<QpAttr>,
    mask: u32,
    init: &mut MaybeUninit<QpInitAttr>,
) -> c_int {
    zero_or_errno(|| {
        let (found, reported) = c_attributes::encode(&qp.raw.query()?);
        let state =
            if reported & IBV_QP_STATE != 0 { found.qp_state } else { field!(qp, qp_base.state) };
        if mask & IBV_QP_STATE != 0 {
            field!(qp, qp_base.state = state);
        }
        let cap = encode_limits(qp.raw.limits());
        let sq_draining = found.en_sqd_async_notify;
        attr.write(QpAttr { qp_state: state, cur_qp_state: state, cap, sq_draining, ..found });
        init.write(QpInitAttr {
            qp_context: field!(qp, qp_base.qp_context),
            send_cq: field!(qp, qp_base.send_cq),
            recv_cq: field!(qp, qp_base.recv_cq),
            srq: field!(qp, qp_base.srq),
            cap,
            qp_type: qp.raw.qp_type().0.into(),
            sq_sig_all: (!qp.always.is_empty()).into(),
        });
        Ok(())
    })
}

/// No provider promises in which order the bytes of one message land.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_qp: Handle<Qp>, _operation: u32, _flags: u32) -> c_int {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Handle<Qp>) -> c_int {
    zero_or_errno(|| qp.destroy("destroy_qp"))
}
