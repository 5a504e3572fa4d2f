//! Ids: their life, their addresses and their options.

use super::events::{Channel, complete, release_event};
use super::{address, devices};
use crate::abi::{self, Opaque};
use crate::boundary::{array, invalid, unsupported, zero_or_minus_one};
use crate::object::{Handle, Public, field};
use crate::verbs::device;
use crate::wait::Unacknowledged;
use libc::sockaddr;
use parking_lot::Mutex;
use rdma_verbs::raw::cm::{self, IdOption, Key};
use rdma_verbs::{AckTimeout, Gid, LinkLayer, Provider, QpType, Result};
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

#[repr(C)]
pub struct Id {
    pub(super) public: Public<abi::Id>,
    pub(super) raw: cm::Id,
    pub(super) unacknowledged: Unacknowledged,
    pub(super) state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The channel of an id that was made without one, whose calls wait for their own events.
    pub(super) own_channel: Option<Arc<Channel>>,
    /// What the request that it came with allows.
    pub(super) request: Option<cm::Parameters>,
    /// For the queue pair of each request that a listening endpoint takes.
    pub(super) template: Option<Public<abi::QpInitAttr>>,
}

/// Owns the ids. No key is used twice.
static IDS: Mutex<BTreeMap<Key, Arc<Id>>> = Mutex::new(BTreeMap::new());

impl Id {
    pub(super) fn adopt(raw: cm::Id, channel: Handle<Channel>, context: Opaque) -> Handle<Self> {
        let public = Public::new(abi::Id {
            channel: Some(channel),
            context,
            ps: abi::RDMA_PS_TCP,
            qp_type: QpType::RC.0.into(),
            ..Default::default()
        });
        let (unacknowledged, state) = Default::default();
        let id = Arc::new(Self { public, raw, unacknowledged, state });
        // SAFETY: the table keeps it until it is destroyed.
        let handle = unsafe { Handle::to(&id) };
        IDS.lock().insert(id.raw.key(), id);
        handle
    }

    /// The id that an event is about, which then stays until the event is acknowledged.
    pub(super) fn report(key: Key) -> Option<Handle<Self>> {
        IDS.lock().get(&key).map(|id| {
            id.unacknowledged.add();
            // SAFETY: `destroy` now waits.
            unsafe { Handle::to(id) }
        })
    }

    pub(super) fn create(
        channel: Option<Handle<Channel>>,
        context: Opaque,
        port_space: u32,
    ) -> Result<Handle<Self>> {
        if port_space != abi::RDMA_PS_TCP {
            return Err(unsupported("create_id", "any port space but RDMA_PS_TCP"));
        }
        let (channel, own_channel) = Channel::or_own(channel)?;
        let id = Self::adopt(channel.raw.create_id(), channel, context);
        id.state.lock().own_channel = own_channel;
        Ok(id)
    }

    pub(super) fn destroy(id: Handle<Self>) {
        release_event(id);
        let owner = IDS.lock().remove(&id.raw.key());
        id.unacknowledged.wait_for_none();
        drop(owner);
    }

    pub(super) fn is_synchronous(&self) -> bool {
        self.state.lock().own_channel.is_some()
    }

    /// Brings the public addresses and the device up to date.
    pub(super) fn refresh(&self) -> Result<()> {
        let cm::Addresses { local, peer } = self.raw.addresses()?;
        field!(self, route.src = address::encode(local));
        field!(self, route.dst = address::encode(peer));
        // The kernel gives no device for this, and libfabric would take ours for the only one.
        if peer.is_none() && local.is_some_and(|local| local.ip().is_loopback()) {
            return Ok(());
        }
        let Some((found, port)) = self.raw.device()? else { return Ok(()) };
        let (context, pd) = devices::open(device::intern(found))?;
        field!(self, verbs = Some(context));
        field!(self, pd = field!(self, pd).or(Some(pd)));
        field!(self, port_num = port);
        // On Ethernet a GID is the IP address. `shm0` has one GID for both ends.
        let is_ethernet = match found.provider() {
            Some(Provider::Rxe | Provider::Siw | Provider::Roce) => true,
            _ => context.raw.query_port(port)?.link_layer == LinkLayer::ETHERNET,
        };
        let shared = if is_ethernet { None } else { Some(context.raw.select_gid(port, None)?.gid) };
        let gid = |end: Option<SocketAddr>| {
            abi::Gid(end.map_or(Gid::default(), |end| shared.unwrap_or(end.ip().into())).0)
        };
        field!(
            self,
            route.ibaddr = abi::IbAddr { sgid: gid(local), dgid: gid(peer), pkey: 0xffff }
        );
        Ok(())
    }

    pub(super) fn migrate(&self, channel: Option<Handle<Channel>>) -> Result<()> {
        let (channel, own_channel) = Channel::or_own(channel)?;
        self.raw.migrate(&channel.raw)?;
        field!(self, channel = Some(channel));
        self.state.lock().own_channel = own_channel;
        Ok(())
    }
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_create_id")]
pub(super) extern "C" fn create_id(
    channel: Option<Handle<Channel>>,
    id: &mut MaybeUninit<Handle<Id>>,
    context: Opaque,
    port_space: u32,
) -> c_int {
    zero_or_minus_one(|| {
        id.write(Id::create(channel, context, port_space)?);
        Ok(())
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_destroy_id")]
extern "C" fn destroy_id(id: Handle<Id>) -> c_int {
    zero_or_minus_one(|| {
        Id::destroy(id);
        Ok(())
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_migrate_id")]
extern "C" fn migrate_id(id: Handle<Id>, channel: Option<Handle<Channel>>) -> c_int {
    zero_or_minus_one(|| {
        if channel.is_none() && id.is_synchronous() {
            return Err(invalid("migrate_id", "the id has no channel already"));
        }
        release_event(id);
        id.migrate(channel)?;
        id.unacknowledged.wait_for_none();
        Ok(())
    })
}

unsafe fn required(verb: &'static str, address: *const sockaddr) -> Result<SocketAddr> {
    // SAFETY: the caller's contract is passed on.
    unsafe { address::decode(verb, address) }?
        .ok_or_else(|| invalid(verb, "the address is missing"))
}

fn timeout(milliseconds: c_int) -> Duration {
    Duration::from_millis(milliseconds.try_into().unwrap_or(0))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_bind_addr")]
pub(super) unsafe extern "C" fn bind_addr(id: Handle<Id>, address: *const sockaddr) -> c_int {
    zero_or_minus_one(|| {
        // SAFETY: it is the program's address.
        id.raw.bind(unsafe { required("bind", address) }?)?;
        id.refresh()
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_listen")]
extern "C" fn listen(id: Handle<Id>, backlog: c_int) -> c_int {
    zero_or_minus_one(|| id.raw.listen(backlog.try_into().unwrap_or(0)).and_then(|()| id.refresh()))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_resolve_addr")]
pub(super) unsafe extern "C-unwind" fn resolve_addr(
    id: Handle<Id>,
    source: *const sockaddr,
    peer: *const sockaddr,
    milliseconds: c_int,
) -> c_int {
    const VERB: &str = "resolve_addr";
    complete(id, || {
        // SAFETY: they are the program's addresses.
        let (source, peer) = unsafe { (address::decode(VERB, source)?, required(VERB, peer)?) };
        field!(id, route.dst = address::encode(Some(peer)));
        id.raw.resolve_addr(source, peer, timeout(milliseconds))
    })
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_resolve_route")]
pub(super) extern "C-unwind" fn resolve_route(id: Handle<Id>, milliseconds: c_int) -> c_int {
    complete(id, || id.raw.resolve_route(timeout(milliseconds)))
}

/// In network order, and 0 if there is none.
fn port_of(address: libc::sockaddr_storage) -> u16 {
    // SAFETY: the storage is long enough for any family.
    let decoded = unsafe { address::decode("get_port", (&raw const address).cast()) };
    decoded.ok().flatten().map_or(0, |address| address.port().to_be())
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_get_src_port")]
extern "C" fn get_src_port(id: Handle<Id>) -> u16 {
    port_of(field!(id, route.src))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_get_dst_port")]
extern "C" fn get_dst_port(id: Handle<Id>) -> u16 {
    port_of(field!(id, route.dst))
}

#[unsafe(export_name = "rdma_verbs_cm_rdma_set_option")]
unsafe extern "C" fn set_option(
    id: Handle<Id>,
    level: u32,
    name: u32,
    value: *const u8,
    length: usize,
) -> c_int {
    const VERB: &str = "set_option";
    zero_or_minus_one(|| {
        if level != abi::RDMA_OPTION_ID || name > abi::RDMA_OPTION_ID_ACK_TIMEOUT {
            return Err(unsupported(VERB, format_args!("option {name} of level {level}")));
        }
        // SAFETY: the program gives a value of that length.
        let option = match (name, unsafe { array(value, length) }) {
            (abi::RDMA_OPTION_ID_TOS, &[tos]) => Some(IdOption::TypeOfService(tos)),
            (abi::RDMA_OPTION_ID_REUSEADDR, int @ [_, _, _, _]) => {
                Some(IdOption::ReuseAddress(int != [0; 4]))
            }
            (abi::RDMA_OPTION_ID_AFONLY, int @ [_, _, _, _]) => {
                Some(IdOption::FamilyOnly(int != [0; 4]))
            }
            (abi::RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) => {
                AckTimeout::from_code(code).map(IdOption::AckTimeout)
            }
            _ => None,
        };
        id.raw.set_option(option.ok_or_else(|| invalid(VERB, "the value or its length is wrong"))?)
    })
}
