//! Sizes and values that are out of range. Each error names the attribute, the value and the limit.

use crate::state::{Values, in_reset};
use rdma_verbs::raw::{self, CompletionChannel, CqOptions};
use rdma_verbs::{
    Access, CompletionQueue, ConnectOptions, Device, ErrorKind, Features, Mtu, QpAttributes,
    QpState, QueueLimits,
};
use rdma_verbs_tests::*;
use std::fmt::Debug;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: queue_sizes, connect_options);
    cases!(suite:
        completion_queue_size,
        completion_queue_room,
        ports_and_partitions,
        memory_sizes,
        attribute_values.needs(Features::ENDPOINT_CONNECT),
        objects_of_another_context,
    );
}

/// Checks the refusal of a value that is one above `limit`.
#[track_caller]
fn assert_over(result: rdma_verbs::Result<impl Debug>, attribute: &str, limit: impl Into<u64>) {
    let limit = limit.into();
    let value = format!("{attribute} is {},", limit + 1);
    let error = assert_error(result, ErrorKind::LimitExceeded, &[&value]);
    assert!(error.to_string().ends_with(&format!(" is {limit}")), "{error}");
    assert_eq!(error.errno(), libc::EINVAL);
}

fn queue_sizes<E: End>(device: &Device) -> Result<()> {
    let context = device.open()?;
    let attributes = context.attributes();
    macro_rules! check {
        ($($field:ident <= $limit:expr;)*) => {$(
            let limits = QueueLimits { $field: $limit + 1, ..QueueLimits::default() };
            let made = E::new(context.alloc_pd()?, &Setup { limits, ..Setup::default() });
            assert_over(made.map(drop), stringify!($field), $limit);
        )*};
    }
    check! {
        send_depth <= attributes.max_qp_wr;
        recv_depth <= attributes.max_qp_wr;
        send_pieces <= attributes.max_sge;
        recv_pieces <= attributes.max_sge;
        inline_bytes <= context.capabilities().max_inline_data;
    }
    Ok(())
}

fn connect_options<E: End>(device: &Device) -> Result<()> {
    let context = device.open()?;
    let attributes = context.attributes();
    let make = |change: &dyn Fn(&mut ConnectOptions)| {
        E::new(context.alloc_pd()?, &Setup::default().options(change)).map(drop)
    };
    // A port with no partitions takes the default of 0.
    let last_pkey = context.query_port(1)?.pkey_tbl_len.saturating_sub(1);
    let ports = attributes.phys_port_cnt;
    assert_over(make(&|options| options.retries = 8), "retries", 7u8);
    assert_over(make(&|options| options.rnr_retries = 8), "rnr_retries", 7u8);
    assert_over(make(&|options| options.service_level = 16), "service_level", 15u8);
    assert_over(make(&|options| options.port = ports + 1), "port", ports);
    assert_over(make(&|options| options.pkey_index = last_pkey + 1), "pkey_index", last_pkey);
    let deepest = attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom);
    if let Ok(too_deep) = u8::try_from(deepest + 1) {
        assert_over(make(&|options| options.read_depth = Some(too_deep)), "read_depth", deepest);
    }
    Ok(())
}

fn completion_queue_size(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (most, vectors) = (context.attributes().max_cqe, context.capabilities().completion_vectors);
    assert_over(context.create_cq(most + 1), "capacity", most);
    assert_over(raw::CompletionQueue::create(&context, most + 1), "capacity", most);
    assert_error(context.create_cq(0), ErrorKind::InvalidArgument, &["capacity is 0"]);
    assert_over(CompletionQueue::new(&context, 1, vectors), "vector", vectors - 1);
    CompletionQueue::new(&context, 1, vectors - 1)?;
    Ok(())
}

fn completion_queue_room(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(20)?;
    let build = |send, recv| pd.rc_queue_pair(&cq).send_depth(send).recv_depth(recv).build();
    let _first = build(4, 6)?;
    let over = ErrorKind::LimitExceeded;
    assert_error(build(11, 0), over, &["send_depth is 11", "only 10", "capacity of 20"]);
    assert_error(build(4, 7), over, &["recv_depth is 7", "capacity of 20"]);
    assert_eq!(cq.available(), 10);
    let _second = build(4, 6)?;
    assert_eq!(cq.available(), 0);
    Ok(())
}

fn ports_and_partitions(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (ports, slots) = (context.attributes().phys_port_cnt, context.query_port(1)?.pkey_tbl_len);
    assert_error(context.query_port(0), ErrorKind::InvalidArgument, &["count from 1"]);
    assert_over(context.query_port(ports + 1), "port", ports);
    assert_over(context.query_gids(ports + 1), "port", ports);
    assert_over(context.query_pkey(ports + 1, 0), "port", ports);
    if let Some(last) = slots.checked_sub(1) {
        assert_over(context.query_pkey(1, slots), "pkey_index", last);
    }
    Ok(())
}

fn memory_sizes(device: &Device) -> Result<()> {
    let pd = device.open()?.alloc_pd()?;
    let invalid = ErrorKind::InvalidArgument;
    assert_error(pd.buffer_pool(0, 8), invalid, &["count is 0"]);
    assert_error(pd.buffer(0), invalid, &["capacity is 0"]);
    assert_error(pd.region(0, Access::empty()), invalid, &["length is 0"]);
    assert_error(pd.frozen(&[], Access::empty()), invalid, &["length is 0"]);
    assert_over(pd.buffer((1 << 31) + 1), "capacity", 1u32 << 31);
    assert_error(pd.buffer_pool(usize::MAX, 2), ErrorKind::LimitExceeded, &["count is"]);
    assert_error(pd.alloc_memory(1 << 62), ErrorKind::Exhausted, &[&(1u64 << 62).to_string()]);
    assert_error(pd.region(8, Access::from_bits_retain(1 << 19)), invalid, &["unknown bits"]);
    Ok(())
}

fn attribute_values(device: &Device) -> Result<()> {
    const LARGEST: u32 = (1 << 24) - 1;
    let end = in_reset(device)?;
    let (values, device) = (Values::for_loopback(&end.qp)?, end.pd().context().attributes());
    macro_rules! check {
        ($state:ident: $($field:ident <= $limit:expr),*) => {
            let valid = values.to_reach(QpState::$state);
            $(if let Ok(value) = (u64::from($limit) + 1).try_into() {
                let attributes = QpAttributes { $field: Some(value), ..valid.clone() };
                assert_over(end.qp.modify(&attributes), stringify!($field), $limit);
            })*
            end.qp.modify(&valid)?;
        };
    }
    check!(INIT: port <= device.phys_port_cnt);
    let odd_mtu = QpAttributes { path_mtu: Some(Mtu(6)), ..values.to_reach(QpState::RTR) };
    assert_error(end.qp.modify(&odd_mtu), ErrorKind::InvalidArgument, &["path_mtu", "4096"]);
    check!(RTR: dest_qp_number <= LARGEST, recv_psn <= LARGEST, responder_depth <= device.max_qp_rd_atom);
    check!(RTS: send_psn <= LARGEST, retries <= 7u8, rnr_retries <= 7u8, initiator_depth <= device.max_qp_init_rd_atom);
    Ok(())
}

fn objects_of_another_context(device: &Device) -> Result<()> {
    let (pd, other) = (device.open()?.alloc_pd()?, device.open()?);
    let (own, foreign) = (pd.context().create_cq(256)?, other.create_cq(256)?);
    let invalid = ErrorKind::InvalidArgument;
    assert_error(
        pd.rc_queue_pair(&foreign).build(),
        invalid,
        &["send completion queue", "another context"],
    );
    assert_error(
        pd.rc_queue_pair(&own).recv_cq(&foreign).build(),
        invalid,
        &["receive completion queue"],
    );
    assert_eq!((own.available(), foreign.available()), (256, 256));

    let mut options = CqOptions::default();
    options.channel = Some(CompletionChannel::create(&other)?);
    let made = raw::CompletionQueue::create_with(pd.context(), 1, &options);
    assert_error(made, invalid, &["channel", "another context"]);
    Ok(())
}
