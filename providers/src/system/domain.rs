//! Protection domains and address handles.

use super::object::{Object, Session};
use super::registration::{Bindable, Registration, Window};
use super::{Library, qp, srq};
use crate::c_attributes::encode_path;
use crate::contract::{
    self, Access, AddressVector, DmaBufRange, Native, NewQueuePair, NewSharedRecvQueue, QpRequest,
    Result, SrqRequest, WindowType,
};
use crate::uverbs::explain_registration;
use rdma_verbs_sys::libibverbs as abi;
use std::os::fd::{AsRawFd, RawFd};
use std::ptr::NonNull;
use std::sync::Arc;

pub(super) struct ProtectionDomain {
    pub(super) object: Object<abi::Pd>,
    pub(super) bindable: Arc<Bindable>,
}

impl ProtectionDomain {
    pub(super) fn new(session: &Arc<Session>) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        let object = unsafe {
            let create = |ibv: &Library| (ibv.ibv_alloc_pd)(session.context);
            Object::new(session, "alloc_pd", create, session.library.ibv_dealloc_pd)
        }?;
        Ok(Self { object, bindable: Arc::default() })
    }

    /// Only a driver that has the verb gets as far as finding fault with the descriptor.
    pub(super) fn takes_dma_bufs(&self) -> bool {
        let refused = self.import(-1, 0, 1, 0, Access::empty());
        refused.is_err_and(|error| error.errno() == libc::EBADF)
    }

    fn import(
        &self,
        fd: RawFd,
        offset: u64,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<Registration> {
        // SAFETY: that is such a function, and the kernel checks the descriptor and the range.
        unsafe {
            Registration::new(self, "reg_dmabuf_mr", access, |ibv| {
                let pd = self.object.pointer;
                (ibv.ibv_reg_dmabuf_mr)(pd, offset, length, address, fd, access.bits())
            })
        }
    }
}

impl contract::ProtectionDomain for ProtectionDomain {
    unsafe fn register(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        // SAFETY: the caller's contract is passed on.
        unsafe { self.register_at(start, length, start.addr() as u64, access) }
    }

    unsafe fn register_at(
        &self,
        start: *mut u8,
        length: usize,
        address: u64,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        // SAFETY: that is such a function, and the caller lends the memory.
        let made = unsafe {
            Registration::new(self, "reg_mr", access, |ibv| {
                (ibv.ibv_reg_mr_iova2)(self.object.pointer, start, length, address, access.bits())
            })
        };
        let driver = self.object.session.driver.id();
        let explain =
            |error| explain_registration(error, driver, start.addr() as u64, length as u64, access);
        Ok(Box::new(made.map_err(explain)?))
    }

    fn register_dma_buf(
        &self,
        range: DmaBufRange<'_>,
        access: Access,
    ) -> Result<Box<dyn contract::Registration>> {
        let DmaBufRange { fd, offset, length, address } = range;
        let made = self.import(fd.as_raw_fd(), offset, length, address, access);
        Ok(Box::new(made.map_err(|error| match error.errno() {
            libc::EINVAL => error.context(format_args!(
                "the descriptor is no dma-buf that has {length} bytes at offset {offset}"
            )),
            _ => error,
        })?))
    }

    fn create_qp(&self, request: &QpRequest<'_>) -> Result<NewQueuePair> {
        qp::create(self, request)
    }

    fn create_srq(&self, request: &SrqRequest) -> Result<NewSharedRecvQueue> {
        srq::create(self, request)
    }

    fn create_ah(&self, path: &AddressVector) -> Result<Box<dyn contract::AddressHandle>> {
        let (session, mut path) = (&self.object.session, encode_path(*path));
        // SAFETY: the two functions are a pair.
        let object = unsafe {
            let create = |ibv: &Library| (ibv.ibv_create_ah)(self.object.pointer, &raw mut path);
            Object::new(session, "create_ah", create, session.library.ibv_destroy_ah)
        }?;
        Ok(Box::new(object))
    }

    fn alloc_window(&self, kind: WindowType) -> Result<Box<dyn contract::Window>> {
        Ok(Box::new(Window::new(self, kind)?))
    }

    fn native(&self) -> Native {
        NonNull::new(self.object.pointer.cast())
    }
}

impl contract::AddressHandle for Object<abi::Ah> {
    fn id(&self) -> u64 {
        self.pointer.expose_provenance() as u64
    }
}
