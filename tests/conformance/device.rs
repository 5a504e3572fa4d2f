//! Finding, opening and querying devices.
#![allow(unsafe_code)]

use rdma_verbs::{
    AtomicSupport, Context, Device, ErrorKind, Features, Gid, GidType, LinkLayer, Mtu, PortState,
    Provider, Transport,
};
use rdma_verbs_tests::*;
use std::net::IpAddr;
use std::{env, fs};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        is_listed_once_and_opens_by_name,
        unknown_name_lists_the_known,
        default_has_a_provider,
        variable_picks_the_default,
        limits_are_usable,
        port_is_active,
        gid_queries_agree,
        default_partition_is_first,
        two_contexts_connect,
        agrees_with_sysfs.except(Provider::Shm),
        has_every_feature,
        gids_are_the_interface_addresses.only(Provider::Rxe).in_guest(),
    );
}

fn set_default_device(name: Option<&str>) {
    const VARIABLE: &str = "RDMA_VERBS_DEVICE";
    // SAFETY: the case has a process of its own, with one thread and no open device.
    unsafe {
        match name {
            Some(name) => env::set_var(VARIABLE, name),
            None => env::remove_var(VARIABLE),
        }
    }
}

fn is_listed_once_and_opens_by_name(device: &Device) -> Result<()> {
    assert_eq!(Device::list()?.iter().filter(|other| other.name() == device.name()).count(), 1);
    assert_eq!(Device::find(device.name())?.guid(), device.guid());
    let context = Context::open(device.name())?;
    assert_eq!(context.device().name(), device.name());
    assert_eq!(context.attributes().node_guid, device.guid());
    Ok(())
}

fn unknown_name_lists_the_known(device: &Device) -> Result<()> {
    let error =
        assert_error(Context::open("no\x1bsuch"), ErrorKind::NoDevice, &["such", device.name()]);
    assert!(!error.to_string().contains('\x1b'));
    assert_eq!(error.errno(), libc::ENODEV);
    Ok(())
}

fn default_has_a_provider(_: &Device) -> Result<()> {
    set_default_device(None);
    let default = Device::find_default()?;
    assert!(default.provider().is_some());
    set_default_device(Some(""));
    let context = Context::open_default()?;
    assert_eq!(context.device().name(), default.name());
    assert_eq!(context.query_port(1)?.state, PortState::ACTIVE);
    Ok(())
}

fn variable_picks_the_default(device: &Device) -> Result<()> {
    for listed in Device::list()? {
        set_default_device(Some(listed.name()));
        assert_eq!(Device::find_default()?.name(), listed.name());
    }
    set_default_device(Some("absent0"));
    let phrases = ["RDMA_VERBS_DEVICE", "absent0", device.name()];
    assert_error(Context::open_default(), ErrorKind::NoDevice, &phrases);
    Ok(())
}

fn limits_are_usable(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (attributes, capabilities) = (context.attributes(), context.capabilities());
    let has_atomics = capabilities.features.contains(Features::ATOMICS);
    assert_eq!(attributes.atomic_cap != AtomicSupport::NONE, has_atomics);
    assert_eq!(context.create_cq(attributes.max_cqe)?.capacity(), attributes.max_cqe);
    let mut setup = Setup::default().pieces(attributes.max_sge);
    setup.limits.inline_bytes = capabilities.max_inline_data;
    let (mut a, mut b) = Safe::pair_on(&context, &setup)?;
    exchange(&mut a, &mut b)
}

fn port_is_active(device: &Device) -> Result<()> {
    let port = device.open()?.query_port(1)?;
    assert_eq!(port.state, PortState::ACTIVE);
    assert!(port.active_mtu.bytes().is_some() && port.active_mtu <= port.max_mtu, "{port:?}");
    assert!(port.max_msg_sz >= 1 << 20, "{port:?}");
    Ok(())
}

fn gid_queries_agree(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (table, slots) = (context.query_gids(1)?, context.query_port(1)?.gid_tbl_len);
    for entry in &table {
        assert!(entry.index < slots && !entry.gid.is_zero(), "{entry:?}");
        assert_eq!(context.query_gid(1, entry.index)?, *entry);
        assert_eq!(context.select_gid(1, Some(entry.gid))?.gid, entry.gid);
    }
    assert!(table.contains(&context.select_gid(1, None)?));
    let phrases = [&format!("GID index {slots}")[..], &table[0].gid.to_string()];
    assert_error(context.query_gid(1, slots), ErrorKind::InvalidArgument, &phrases);
    Ok(())
}

fn default_partition_is_first(device: &Device) -> Result<()> {
    let first = device.open()?.query_pkey(1, 0);
    if device.transport() == Transport::IWARP {
        assert_error(first, ErrorKind::Unsupported, &["no partition"]);
    } else {
        assert_eq!(first?, 0xffff);
    }
    Ok(())
}

fn two_contexts_connect(device: &Device) -> Result<()> {
    let mut safe = Safe::open(device, &Setup::default())?;
    let mut raw = Raw::open(device, &Setup::default())?;
    connect(&safe.qp, &raw.qp)?;
    exchange(&mut safe, &mut raw)?;
    exchange(&mut raw, &mut safe)
}

fn agrees_with_sysfs(device: &Device) -> Result<()> {
    let read = |name: &str| -> Result<String> {
        let path = format!("/sys/class/infiniband/{}/{name}", device.name());
        Ok(fs::read_to_string(path)?.trim().replace(':', ""))
    };
    let context = device.open()?;
    assert_eq!(format!("{:016x}", device.guid()), read("node_guid")?);
    assert_eq!(format!("{:016x}", context.attributes().sys_image_guid), read("sys_image_guid")?);
    for entry in context.query_gids(1)? {
        let gid = format!("{:032x}", u128::from_be_bytes(entry.gid.0));
        assert_eq!(gid, read(&format!("ports/1/gids/{}", entry.index))?);
    }
    Ok(())
}

/// Cases are skipped where a feature is missing, so a feature must not go missing unnoticed.
fn has_every_feature(device: &Device) -> Result<()> {
    let context = device.open()?;
    assert_eq!(context.native_handle().is_some(), goes_through_system(device));
    if device.provider() == Some(Provider::Siw) {
        let all = Features::SHARED_RECV_QUEUES
            | Features::SEND_WITH_INVALIDATE
            | Features::ERROR_IS_FINAL
            | Features::PRIVATE_READ_SINKS;
        assert_eq!((context.capabilities().features, device.transport()), (all, Transport::IWARP));
        assert_eq!(context.query_port(1)?.link_layer, LinkLayer::ETHERNET);
        return Ok(());
    }
    let wanted = Features::IMMEDIATE_DATA
        | Features::ATOMICS
        | Features::ENDPOINT_CONNECT
        | Features::ORDERED_COMPLETIONS;
    assert!(context.capabilities().features.contains(wanted));
    assert_eq!(device.transport(), Transport::INFINIBAND);
    let is_roce = device.provider() != Some(Provider::Shm);
    let link_layer = if is_roce { LinkLayer::ETHERNET } else { LinkLayer::INFINIBAND };
    assert_eq!(context.query_port(1)?.link_layer, link_layer);
    Ok(())
}

fn gids_are_the_interface_addresses(device: &Device) -> Result<()> {
    let context = device.open()?;
    let interface = fs::read_to_string("/sys/class/net/veth0/ifindex")?.trim().parse()?;
    for (index, address) in [(1, "192.0.2.1"), (2, "2001:db8::1")] {
        let entry = context.query_gid(1, index)?;
        assert_eq!(entry.gid, Gid::from(address.parse::<IpAddr>()?));
        assert_eq!((entry.gid_type, entry.interface_index), (GidType::ROCE_V2, Some(interface)));
    }
    assert_eq!(context.select_gid(1, None)?.index, 1);
    assert_eq!(context.query_port(1)?.active_mtu, Mtu::BYTES_4096);
    Ok(())
}
