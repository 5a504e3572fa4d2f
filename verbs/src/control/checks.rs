//! The values that a queue pair's attributes may have.

use crate::context::check_pkey_index;
use crate::diagnosis::{self, Quoted};
use crate::limits::{MAX_24_BITS, at_most, invalid};
use crate::{
    Access, AddressVector, Context, Error, ErrorKind, Features, LinkLayer, Mtu, PortAttributes,
    QpAttributes, QpState, Result,
};

const VERB: &str = "modify_qp";

const MAX_RETRIES: (&str, u32) = ("the limit", 7);

/// `bound_port` is the port that the queue pair is on now.
pub(super) fn check_values(
    context: &Context,
    bound_port: u8,
    attributes: &QpAttributes,
) -> Result<()> {
    if attributes.state == Some(QpState::SQD) {
        context.require(VERB, Features::DRAIN)?;
    }
    let device = context.attributes();
    let widen = |value: Option<u8>| value.map(u32::from);
    for (name, value, limit) in [
        ("dest_qp_number", attributes.dest_qp_number, MAX_24_BITS),
        ("recv_psn", attributes.recv_psn, MAX_24_BITS),
        ("send_psn", attributes.send_psn, MAX_24_BITS),
        ("retries", widen(attributes.retries), MAX_RETRIES),
        ("rnr_retries", widen(attributes.rnr_retries), MAX_RETRIES),
        (
            "initiator_depth",
            widen(attributes.initiator_depth),
            ("the device's max_qp_init_rd_atom", device.max_qp_init_rd_atom),
        ),
        (
            "responder_depth",
            widen(attributes.responder_depth),
            ("the device's max_qp_rd_atom", device.max_qp_rd_atom),
        ),
    ] {
        at_most(VERB, (name, value.unwrap_or(0)), limit)?;
    }
    if let Some(access) = attributes.access.filter(|access| !Access::all().contains(*access)) {
        return Err(invalid(VERB, format_args!("access has unknown bits: {access:?}")));
    }
    if let Some(access) = attributes.access.filter(|access| access.intersects(Access::TUNING)) {
        let tuning = access & Access::TUNING;
        return Err(invalid(VERB, format_args!("only a registration can have {tuning:?}")));
    }
    let port = attributes.port.unwrap_or(bound_port);
    if attributes.port.is_some() {
        context.check_port(VERB, port)?;
    }
    // Slot 0 always exists, so the usual move to INIT needs no query.
    let pkey_index = attributes.pkey_index.unwrap_or(0);
    if pkey_index == 0 && attributes.path.is_none() && attributes.path_mtu.is_none() {
        return Ok(());
    }
    let link = context.query_port(port)?;
    check_pkey_index(VERB, pkey_index, &link)?;
    attributes.path_mtu.map_or(Ok(()), |mtu| check_mtu(VERB, mtu, &link))?;
    let Some(path) = attributes.path else { return Ok(()) };
    if path.port != port {
        let message =
            format_args!("path.port is {}, but the queue pair is on port {port}", path.port);
        return Err(invalid(VERB, message));
    }
    check_path(VERB, context, &path, &link)
}

/// rxe takes any MTU, and then loses the packets that its link cannot carry.
pub(crate) fn check_mtu(verb: &'static str, mtu: Mtu, link: &PortAttributes) -> Result<()> {
    if mtu.bytes().is_none() {
        return Err(invalid(
            verb,
            format_args!("path_mtu is {mtu}, but must be 256, 512, 1024, 2048 or 4096"),
        ));
    }
    at_most(verb, ("path_mtu", mtu), ("the port's active MTU", link.active_mtu))
}

pub(crate) fn check_path(
    verb: &'static str,
    context: &Context,
    path: &AddressVector,
    link: &PortAttributes,
) -> Result<()> {
    at_most(verb, ("service_level", path.service_level), ("the limit", 15))?;
    let Some(route) = path.route else {
        if link.link_layer != LinkLayer::ETHERNET && !link.grh_required {
            return Ok(());
        }
        let message = format_args!(
            "path.route is missing: port {} is Ethernet or routed, so it needs a GID route, and a LID is not enough",
            path.port
        );
        return Err(invalid(verb, message));
    };
    if route.dest_gid.is_zero() {
        let message = "path.route.dest_gid is zero; the peer must choose one of its GIDs";
        return Err(invalid(verb, message));
    }
    at_most(verb, ("flow_label", route.flow_label), ("the largest 20-bit value", (1 << 20) - 1))?;
    if route.dest_gid.to_ip().is_multicast() {
        return Ok(());
    }
    context.provider().check_reach(verb, route.dest_gid)
}

/// Adds what the GID table knows to a refused change of path.
pub(crate) fn explain_path(context: &Context, path: Option<AddressVector>, error: Error) -> Error {
    let Some(AddressVector { port, route: Some(route), .. }) = path else {
        return error;
    };
    let source = match context.query_gid(port, route.source_gid_index.into()) {
        Ok(source) => source,
        Err(cause) => {
            return error.explain(cause.kind(), format_args!("source_gid_index: {cause}"));
        }
    };
    let (from, to) = (source.gid, route.dest_gid);
    if from.to_ip().is_ipv4() != to.to_ip().is_ipv4() {
        let explanation =
            format_args!("the source GID {from} and dest_gid {to} are of different IP versions");
        return error.explain(ErrorKind::InvalidArgument, explanation);
    }
    if source.interface_index.is_none()
        || !matches!(
            error.kind(),
            ErrorKind::TimedOut | ErrorKind::Unreachable | ErrorKind::NoDevice
        )
    {
        return error;
    }
    if let Err(cause) = diagnosis::check_source(context, port, &source) {
        return error.caused_by(&cause);
    }
    let interface = context.device().interface(port);
    let interface = interface.map_or("its interface".into(), |name| Quoted(name).to_string());
    error.explain(
        ErrorKind::Unreachable,
        format_args!("the route or neighbour lookup from {from} on {interface} to {to} failed; check that `ping {}` works from here", to.to_ip()),
    )
}
