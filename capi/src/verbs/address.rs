//! Address handles and multicast groups.

use super::{ContextHandle, Pd, Qp};
use crate::abi;
use crate::boundary::{guard, zero_or_errno, zero_or_minus_one};
use crate::object::{Claim, Handle, Object};
use rdma_verbs::raw::{DatagramTarget, HEADER_LEN, Origin};
use rdma_verbs::{AddressHandle, AddressVector, Destination, Gid, Result, Sender};
use rdma_verbs_providers::c_attributes::{decode_path, encode_path};
use std::ffi::c_int;
use std::mem::MaybeUninit;

pub type Ah = Object<abi::Ah, (Destination, Claim)>;

impl Ah {
    #[inline(always)]
    pub fn target(&self, qp_number: u32, qkey: u32) -> DatagramTarget {
        DatagramTarget { qp_number, qkey, ..self.0.target() }
    }
}

fn create(pd: Handle<Pd>, path: &AddressVector) -> Result<Handle<Ah>> {
    let destination = AddressHandle::create(&pd, path)?.destination(0, 0)?;
    let public = abi::Ah { context: pd.context.as_ptr(), pd: Some(pd), handle: 0 };
    Ok(pd.context.adopt(None, public, (destination, pd.claim())))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah(pd: Handle<Pd>, attr: &abi::AhAttr) -> Option<Handle<Ah>> {
    guard(|| create(pd, &decode_path(attr))).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_ah(ah: Handle<Ah>) -> c_int {
    zero_or_errno(|| ah.destroy("destroy_ah"))
}

type Header = [u8; HEADER_LEN];

fn return_path(
    context: ContextHandle,
    port: u8,
    wc: &abi::Wc,
    header: Option<&Header>,
) -> Result<AddressVector> {
    let origin = Origin {
        qp_number: wc.src_qp,
        lid: wc.slid,
        pkey_index: wc.pkey_index,
        service_level: wc.sl,
        path_bits: wc.dlid_path_bits,
        has_header: wc.wc_flags & abi::IBV_WC_GRH != 0 && header.is_some(),
    };
    Sender::parse(origin, header.unwrap_or(&[0; _])).return_path(&context.raw, port)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_init_ah_from_wc(
    context: ContextHandle,
    port: u8,
    wc: &abi::Wc,
    header: Option<&Header>,
    attr: &mut MaybeUninit<abi::AhAttr>,
) -> c_int {
    zero_or_minus_one(|| {
        attr.write(encode_path(return_path(context, port, wc, header)?));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_ah_from_wc(
    pd: Handle<Pd>,
    wc: &abi::Wc,
    header: Option<&Header>,
    port: u8,
) -> Option<Handle<Ah>> {
    guard(|| create(pd, &return_path(pd.context, port, wc, header)?)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_attach_mcast(qp: Handle<Qp>, group: &[u8; 16], lid: u16) -> c_int {
    zero_or_errno(|| qp.raw.attach_multicast(Gid(*group), lid))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_detach_mcast(qp: Handle<Qp>, group: &[u8; 16], lid: u16) -> c_int {
    zero_or_errno(|| qp.raw.detach_multicast(Gid(*group), lid))
}
