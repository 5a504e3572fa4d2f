//! Protection domains and registrations.

use super::ContextHandle;
use crate::abi;
use crate::boundary::{guard, invalid, only_bits, zero_or_errno};
use crate::object::{Claim, Handle, Object, field};
use parking_lot::Mutex;
use rdma_verbs::raw::MemoryRegion;
use rdma_verbs::{Access, ErrorKind, ProtectionDomain, Result};
use std::ffi::c_int;

pub type Pd = Object<abi::Pd, ProtectionDomain>;
/// It is empty after a deregistration that failed.
pub type Mr = Object<abi::Mr, Mutex<Option<(MemoryRegion, Claim)>>>;

/// `IBV_REREG_MR_ERR_INPUT`: the registration is as it was.
const REREG_REFUSED: c_int = -1;

pub fn alloc_pd(context: ContextHandle) -> Result<Handle<Pd>> {
    let public = abi::Pd { context: context.as_ptr(), handle: 0 };
    Ok(context.adopt(None, public, context.raw.alloc_pd()?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_alloc_pd(context: ContextHandle) -> Option<Handle<Pd>> {
    guard(|| alloc_pd(context)).ok()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dealloc_pd(pd: Handle<Pd>) -> c_int {
    zero_or_errno(|| pd.destroy("dealloc_pd"))
}

fn decode_access(verb: &'static str, bits: u32) -> Result<Access> {
    let bits = bits & !(abi::IBV_ACCESS_HUGETLB | abi::IBV_ACCESS_OPTIONAL_RANGE);
    only_bits(verb, "access", bits.into(), Access::all().bits())?;
    Ok(Access::from_bits_retain(bits))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: Handle<Pd>,
    addr: *mut u8,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<Mr>> {
    let register = || {
        let access = decode_access("reg_mr", access)?;
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        // SAFETY: the program lends the memory.
        let region = unsafe {
            MemoryRegion::register_at(&pd, addr, length, iova, access - Access::ZERO_BASED)
        }?;
        let (context, lkey, rkey) =
            (pd.context.as_ptr(), region.local_key().0, region.remote_key().0);
        let public = abi::Mr { context, pd: Some(pd), addr, length, handle: 0, lkey, rkey };
        Ok(pd.context.adopt(None, public, Mutex::new(Some((region, pd.claim())))))
    };
    guard(register).ok()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr_iova(
    pd: Handle<Pd>,
    addr: *mut u8,
    length: usize,
    iova: u64,
    access: u32,
) -> Option<Handle<Mr>> {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, iova, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_reg_mr(
    pd: Handle<Pd>,
    addr: *mut u8,
    length: usize,
    access: u32,
) -> Option<Handle<Mr>> {
    // SAFETY: the contract is the same.
    unsafe { ibv_reg_mr_iova2(pd, addr, length, addr.addr() as u64, access) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_rereg_mr(
    mr: Handle<Mr>,
    flags: u32,
    pd: Option<Handle<Pd>>,
    addr: *mut u8,
    length: usize,
    access: u32,
) -> c_int {
    const VERB: &str = "rereg_mr";
    use abi::{
        IBV_REREG_MR_CHANGE_ACCESS as ACCESS, IBV_REREG_MR_CHANGE_PD as PD,
        IBV_REREG_MR_CHANGE_TRANSLATION as TRANSLATION,
    };
    let change = || {
        if flags == 0 || flags & !(ACCESS | PD | TRANSLATION) != 0 {
            return Err(invalid(VERB, format_args!("flags cannot be {flags:#x}")));
        }
        let mut held = mr.lock();
        let (region, claim) = held.as_mut().ok_or_else(|| invalid(VERB, "it is deregistered"))?;
        let pd = if flags & PD != 0 { pd } else { field!(mr, pd) };
        let pd = pd.filter(|pd| pd.context == mr.context);
        let pd = pd.ok_or_else(|| invalid(VERB, "pd is null or of another context"))?;
        let access =
            if flags & ACCESS != 0 { decode_access(VERB, access)? } else { region.access() };
        if flags & TRANSLATION != 0 {
            // SAFETY: the program lends the new memory.
            *region = unsafe { MemoryRegion::register(&pd, addr, length, access) }?;
            field!(mr, addr = addr);
            field!(mr, length = length);
        } else {
            // SAFETY: the program lends the memory on the new terms.
            unsafe { region.reregister(&pd, access) }?;
        }
        *claim = pd.claim();
        field!(mr, pd = Some(pd));
        field!(mr, lkey = region.local_key().0);
        field!(mr, rkey = region.remote_key().0);
        Ok(0)
    };
    guard(change).unwrap_or(REREG_REFUSED)
}

#[unsafe(no_mangle)]
extern "C" fn ibv_dereg_mr(mr: Handle<Mr>) -> c_int {
    zero_or_errno(|| {
        let held = mr.lock().take();
        let ended = held.map_or(Ok(()), |(region, _claim)| region.deregister());
        if ended.as_ref().is_err_and(|error| error.kind() == ErrorKind::TimedOut) {
            // A stopped peer may yet write the memory, so no later call may report success.
            std::mem::forget(mr.claim());
        }
        ended?;

        mr.destroy("dereg_mr")
    })
}
