//! An open device.

use super::cq::{CompletionChannel, CompletionQueue};
use super::domain::ProtectionDomain;
use super::object::{Session, made, stop_blocking};
use super::{Driver, Library, probe};
use crate::contract::{
    self, Capabilities, CqRequest, DeviceAttributes, DeviceEvent, DeviceInfo, Error, ErrorKind,
    EventKind, GidEntry, Native, NewCompletionQueue, PortAttributes, Result,
};
use crate::machine::Quoted;
use crate::process::Process;
use crate::rxe::Rxe;
use crate::siw::Siw;
use crate::uverbs::Driver as _;
use rdma_verbs_sys::libibverbs as abi;
use std::ffi::CStr;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::{ptr, slice};

const OPEN: &str = "open_device";

pub(super) struct Context {
    pub(super) session: Arc<Session>,
    capabilities: Capabilities,
    board_id: Option<String>,
}

/// Opens the library's device of the same name.
pub(crate) fn open(
    library: Library,
    info: &DeviceInfo,
    driver: Driver,
    board_id: Option<String>,
) -> Result<Box<dyn contract::Context>> {
    let context = open_by_name(&library, &info.name)?;
    let session = Arc::new(Session { library, context, driver, owner: Process::current() });
    stop_blocking(OPEN, session.event_fd())?;
    let attributes = session.query_device()?;
    if attributes.node_guid != info.guid {
        return Err(Error::gone(&info.name));
    }
    let capabilities = Capabilities {
        features: driver.features(info.transport, &attributes),
        max_inline_data: match driver {
            Driver::Rxe => Rxe::MAX_INLINE_DATA,
            Driver::Siw => Siw::MAX_INLINE_DATA,
            Driver::Adapter => 0,
        },
        // SAFETY: the context is open.
        completion_vectors: unsafe { (*context).num_comp_vectors }.cast_unsigned(),
    };
    let mut context = Context { session, capabilities, board_id };
    if driver == Driver::Adapter {
        context.capabilities = probe::complete(&context, capabilities)?;
    }
    Ok(Box::new(context))
}

fn open_by_name(ibv: &Library, name: &str) -> Result<*mut abi::Context> {
    let mut count = 0;
    // SAFETY: the list has that many devices, each with a name. An open device outlives the list.
    unsafe {
        let list = made(OPEN, || (ibv.ibv_get_device_list)(&raw mut count))
            .map_err(|error| error.context("libibverbs cannot list the devices"))?;
        let is_named = |device: &&*mut abi::Device| {
            CStr::from_ptr((ibv.ibv_get_device_name)(**device)).to_bytes() == name.as_bytes()
        };
        let opened = match slice::from_raw_parts(list, count as usize).iter().find(is_named) {
            Some(device) => made(OPEN, || (ibv.ibv_open_device)(*device))
                .map_err(|error| error.context(format_args!("libibverbs cannot open {name:?}"))),
            None => Err(Error::new(
                ErrorKind::Unsupported,
                OPEN,
                format_args!(
                    "{} has no driver plug-in for {name:?}; install it (on Debian, ibverbs-providers)",
                    Quoted(&ibv.file)
                ),
            )),
        };
        (ibv.ibv_free_device_list)(list);
        opened
    }
}

impl Session {
    fn event_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context is open, and closes the descriptor only with itself.
        unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) }
    }
}

impl contract::Context for Context {
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    fn query_device(&self) -> Result<DeviceAttributes> {
        Ok(DeviceAttributes { board_id: self.board_id.clone(), ..self.session.query_device()? })
    }

    fn query_port(&self, port: u8) -> Result<PortAttributes> {
        self.session.query_port(port)
    }

    fn query_gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.session.query_gids(port)
    }

    fn query_pkey(&self, port: u8, index: u16) -> Result<u16> {
        let mut key = 0;
        // SAFETY: the context is open.
        self.session.call("query_pkey", |ibv| unsafe {
            (ibv.ibv_query_pkey)(self.session.context, port, index.into(), &raw mut key)
        })?;
        Ok(u16::from_be(key))
    }

    fn alloc_pd(&self) -> Result<Box<dyn contract::ProtectionDomain>> {
        Ok(Box::new(ProtectionDomain::new(&self.session)?))
    }

    fn create_channel(&self) -> Result<Box<dyn contract::CompletionChannel>> {
        Ok(Box::new(CompletionChannel::new(&self.session)?))
    }

    fn create_cq(&self, request: &CqRequest<'_>) -> Result<NewCompletionQueue> {
        CompletionQueue::create(&self.session, request)
    }

    fn event_fd(&self) -> Result<BorrowedFd<'_>> {
        self.session.enter("event_fd").map(|_| self.session.event_fd())
    }

    fn take_event(&self) -> Result<Option<DeviceEvent>> {
        let (session, mut taken) = (&self.session, abi::AsyncEvent::default());
        // SAFETY: the context is open.
        if !session.take("get_async_event", |ibv| unsafe {
            (ibv.ibv_get_async_event)(session.context, &raw mut taken)
        })? {
            return Ok(None);
        }
        // SAFETY: a destruction waits for the acknowledgement, so the object lives until then.
        let event = unsafe {
            let event = DeviceEvent { kind: EventKind(taken.event_type), element: element(&taken) };
            (session.library.ibv_ack_async_event)(&raw mut taken);
            event
        };
        if session.driver == Driver::Siw {
            Siw::note_event(&event);
        }
        Ok(Some(event))
    }

    fn native(&self) -> Native {
        NonNull::new(self.session.context.cast())
    }
}

/// The token of an event's object, or the number of its port.
///
/// # Safety
///
/// The event has not been acknowledged.
unsafe fn element(event: &abi::AsyncEvent) -> u64 {
    let (kind, object) = (EventKind(event.event_type), event.element);
    // SAFETY: the kind says which member of the union is set.
    let word = unsafe {
        match kind {
            EventKind::CQ_ERR => (*object.cast::<abi::Cq>()).cq_context,
            EventKind::SRQ_ERR | EventKind::SRQ_LIMIT_REACHED => {
                (*object.cast::<abi::Srq>()).srq_context
            }
            _ if kind.is_about_queue_pair() => (*object.cast::<abi::QpBase>()).qp_context,
            _ => return ptr::from_ref(&event.element).cast::<u32>().read().into(),
        }
    };
    word.addr() as u64
}
