//! Memory windows.

use super::{Pd, Qp};
use crate::abi;
use crate::boundary::{guard, invalid, zero_or_errno};
use crate::object::{Claim, Handle, Object, field};
use rdma_verbs::raw::{Binding, LocalKey, MemoryWindow, SendOperation, SendRequest, WindowType};
use rdma_verbs::{Access, RemoteKey};
use std::ffi::c_int;

/// Its key is the public one, which the program keeps up to date for type 2.
pub type Mw = Object<abi::Mw, (MemoryWindow, Claim)>;

pub extern "C" fn alloc_mw(pd: Handle<Pd>, kind: u32) -> Option<Handle<Mw>> {
    let alloc = || {
        let window_type = match kind {
            abi::IBV_MW_TYPE_1 => WindowType::One,
            abi::IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(invalid("alloc_mw", format_args!("there is no type {kind}"))),
        };
        let window = MemoryWindow::alloc(&pd, window_type)?;
        let (context, rkey) = (pd.context.as_ptr(), window.key().0);
        let public = abi::Mw { context, pd: Some(pd), rkey, handle: 0, kind };
        Ok(pd.context.adopt(None, public, (window, pd.claim())))
    };
    guard(alloc).ok()
}

pub extern "C" fn dealloc_mw(mw: Handle<Mw>) -> c_int {
    zero_or_errno(|| mw.destroy("dealloc_mw"))
}

pub fn bind(mw: Handle<Mw>, new_key: u32, info: &abi::BindInfo) -> SendOperation {
    SendOperation::Bind(Binding {
        window: RemoteKey(field!(mw, rkey)),
        new_key: RemoteKey(new_key),
        region: LocalKey(info.mr.map_or(0, |mr| field!(mr, lkey))),
        // Programs pass a registration's flags, whose local ones mean nothing here.
        access: Access::from_bits_retain(info.mw_access_flags)
            & (Access::REMOTE_ALL | Access::ZERO_BASED),
        address: info.addr,
        length: info.length,
    })
}

pub extern "C" fn bind_mw(qp: Handle<Qp>, mw: Handle<Mw>, request: &abi::MwBind) -> c_int {
    zero_or_errno(|| {
        let key = field!(mw, rkey);
        let new_key = key & !0xff | key.wrapping_add(1) & 0xff;
        let operation = bind(mw, new_key, &request.bind_info);
        let flags = qp.flags(request.send_flags, &operation);
        let request = SendRequest { id: request.wr_id, operation, flags, pieces: &[] };
        // SAFETY: it has no pieces, and the program vouches for what it opens.
        unsafe { qp.send.lock().queue.post(request) }?;
        field!(mw, rkey = new_key);
        Ok(())
    })
}
