//! The states of a queue pair, and the attributes that each change takes.

use rdma_verbs::{
    Access, AckTimeout, Device, ErrorKind, Features, Mtu, PostError, QpAttributes, QpState,
    QueuePairHandle, RnrTimer, Status,
};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_at_both_levels!(suite: sends_before_rts_are_never_sent);
    cases!(suite:
        each_required_attribute_is_missed.needs(Features::ENDPOINT_CONNECT),
        each_forbidden_attribute_is_refused.needs(Features::ENDPOINT_CONNECT),
        states_cannot_be_skipped.needs(Features::ENDPOINT_CONNECT),
        query_reports_what_was_set.needs(Features::ENDPOINT_CONNECT),
        reset_takes_no_work,
        raw_send_after_an_abort_is_flushed,
        reset_drops_queued_work_for_good.needs(Features::RESET),
        safe_level_cannot_reset,
        state_that_the_device_changed_is_named.needs(Features::RNR_RETRY),
    );
}

/// Copies one attribute from the second argument to the first.
type CopyField = fn(&mut QpAttributes, &QpAttributes);

macro_rules! fields {
    ($($field:ident),*) => {
        [$((stringify!($field), |to, from| to.$field = from.$field)),*]
    };
}

const FIELDS: [(&str, CopyField); 14] = fields!(
    port,
    pkey_index,
    access,
    path,
    path_mtu,
    dest_qp_number,
    recv_psn,
    send_psn,
    initiator_depth,
    responder_depth,
    ack_timeout,
    retries,
    rnr_timer,
    rnr_retries
);

/// A change of state, as the InfiniBand specification has it for RC.
struct Step {
    to: QpState,
    required: &'static [&'static str],
    optional: &'static [&'static str],
}

/// A whole life, from RESET back to RESET.
const LIFE: [Step; 7] = [
    Step { to: QpState::INIT, required: &["port", "pkey_index", "access"], optional: &[] },
    Step { to: QpState::INIT, required: &[], optional: &["port", "pkey_index", "access"] },
    Step {
        to: QpState::RTR,
        required: &[
            "path",
            "path_mtu",
            "dest_qp_number",
            "recv_psn",
            "responder_depth",
            "rnr_timer",
        ],
        optional: &["pkey_index", "access"],
    },
    Step {
        to: QpState::RTS,
        required: &["send_psn", "initiator_depth", "ack_timeout", "retries", "rnr_retries"],
        optional: &["access", "rnr_timer"],
    },
    Step { to: QpState::RTS, required: &[], optional: &["access", "rnr_timer"] },
    Step { to: QpState::ERR, required: &[], optional: &[] },
    Step { to: QpState::RESET, required: &[], optional: &[] },
];

/// A valid value for every attribute. They connect a queue pair to itself.
pub struct Values(pub QpAttributes);

impl Values {
    pub fn for_loopback(qp: &QueuePairHandle) -> Result<Self> {
        let (connected, _peer) = Raw::pair_on(qp.pd().context(), &Setup::default())?;
        Ok(Self(QpAttributes {
            state: None,
            port: Some(1),
            pkey_index: Some(0),
            access: Some(Access::REMOTE_READ | Access::REMOTE_WRITE),
            path: connected.qp.query()?.path,
            path_mtu: Some(Mtu::BYTES_512),
            dest_qp_number: Some(qp.number()),
            // Close to the end, so that the sequence numbers wrap in the first message.
            recv_psn: Some(0xff_fffd),
            send_psn: Some(0xff_fffd),
            initiator_depth: Some(2),
            responder_depth: Some(4),
            ack_timeout: AckTimeout::from_code(17),
            retries: Some(5),
            rnr_timer: RnrTimer::from_code(13),
            rnr_retries: Some(3),
            ..QpAttributes::default()
        }))
    }

    /// What the move to `state` requires, on the way from RESET to RTS.
    pub fn to_reach(&self, state: QpState) -> QpAttributes {
        let step = LIFE.iter().find(|step| step.to == state).expect("a life passes this state");
        self.select(state, |name| step.required.contains(&name))
    }

    fn select(&self, state: QpState, wanted: impl Fn(&str) -> bool) -> QpAttributes {
        let mut attributes = only_state(state);
        for (_, copy) in FIELDS.iter().filter(|(name, _)| wanted(name)) {
            copy(&mut attributes, &self.0);
        }
        attributes
    }
}

fn only_state(state: QpState) -> QpAttributes {
    QpAttributes { state: Some(state), ..QpAttributes::default() }
}

pub fn in_reset(device: &Device) -> Result<Raw> {
    Ok(Raw::in_reset(&device.open()?.alloc_pd()?, &Setup::default())?)
}

/// Takes a queue pair through its life, and calls `attempt` before each step.
fn before_each_step(
    device: &Device,
    attempt: impl Fn(&Raw, &Values, QpState, &Step),
) -> Result<()> {
    let end = in_reset(device)?;
    let values = Values::for_loopback(&end.qp)?;
    let mut from = QpState::RESET;
    for step in &LIFE {
        attempt(&end, &values, from, step);
        assert_eq!(end.qp.state()?, from, "a refusal changed the state");
        end.qp.modify(&values.select(step.to, |name| {
            step.required.contains(&name) || step.optional.contains(&name)
        }))?;
        from = step.to;
    }
    assert_eq!(end.qp.state()?, from);
    Ok(())
}

fn each_required_attribute_is_missed(device: &Device) -> Result<()> {
    before_each_step(device, |end, values, from, step| {
        for dropped in step.required {
            let attributes =
                values.select(step.to, |name| step.required.contains(&name) && name != *dropped);
            let error = assert_error(end.qp.modify(&attributes), ErrorKind::InvalidArgument, &[]);
            assert_eq!(
                error.to_string(),
                format!("modify_qp: {from:?} to {:?} needs {dropped}", step.to)
            );
        }
    })
}

fn each_forbidden_attribute_is_refused(device: &Device) -> Result<()> {
    before_each_step(device, |end, values, from, step| {
        let allowed = [step.required, step.optional].concat();
        for (added, _) in FIELDS.iter().filter(|(name, _)| !allowed.contains(name)) {
            let attributes =
                values.select(step.to, |name| step.required.contains(&name) || name == *added);
            let error = assert_error(end.qp.modify(&attributes), ErrorKind::InvalidArgument, &[]);
            assert_eq!(
                error.to_string(),
                format!("modify_qp: {from:?} to {:?} does not take {added}", step.to)
            );
        }
    })
}

fn states_cannot_be_skipped(device: &Device) -> Result<()> {
    use QpState as S;
    before_each_step(device, |end, _, from, _| {
        let unreachable: &[_] = match from {
            S::RESET => &[S::RTR, S::RTS, S::SQD, S::ERR],
            S::INIT => &[S::RTS, S::SQD],
            S::RTR => &[S::INIT, S::RTR, S::SQD],
            S::RTS => &[S::INIT, S::RTR],
            _ => &[S::INIT, S::RTR, S::RTS, S::SQD],
        };
        for to in unreachable.iter().chain(&[S::SQE, QpState(99)]) {
            let phrases = [&format!("from {from:?} to {to:?}"), "it can go to"];
            assert_error(end.qp.modify(&only_state(*to)), ErrorKind::InvalidState, &phrases);
        }
    })
}

fn query_reports_what_was_set(device: &Device) -> Result<()> {
    let mut end = in_reset(device)?;
    let values = Values::for_loopback(&end.qp)?;
    for state in [QpState::INIT, QpState::RTR, QpState::RTS] {
        end.qp.modify(&values.to_reach(state))?;
    }
    let set = values.select(QpState::RTS, |_| true);
    assert_eq!(end.qp.query()?, QpAttributes { qkey: Some(0), awaits_drain: Some(false), ..set });

    let bytes = pattern(1, 5000);
    let (source, target) = (Guarded::holding(end.pd(), &bytes)?, Guarded::blank(end.pd(), 5000)?);
    end.post(1, Op::Write(target.target()), source.all())?;
    end.succeeds(1);
    target.assert_holds(&bytes);
    Ok(())
}

fn sends_before_rts_are_never_sent<E: End>(device: &Device) -> Result<()> {
    let mut end = E::open(device, &Setup::default())?;
    let target = Guarded::blank(end.pd(), 8)?;
    for (state, next) in [(QpState::INIT, QpState::RTR), (QpState::RTR, QpState::RTS)] {
        let refused = end.post_inline(1, Op::Write(target.target()), b"early");
        assert_eq!(refused, Err(PostError::WrongState { state }));
        assert_error(refused, ErrorKind::InvalidState, &[&format!("{state:?}"), "connected"]);
        end.recv(2, &[])?;
        if !has(end.pd(), Features::ENDPOINT_CONNECT) {
            // The connection manager takes both steps at once.
            connect_to_itself(end.handle())?;
            break;
        }
        end.handle().modify(&Values::for_loopback(end.handle())?.to_reach(next))?;
    }
    end.post_inline(3, Op::Write(target.target().slice(6..)?), b"ok")?;
    end.succeeds(3);
    end.stays_quiet();
    target.assert_holds_at(&[(6, b"ok")]);
    Ok(())
}

fn reset_takes_no_work(device: &Device) -> Result<()> {
    let (mut a, mut b) = (in_reset(device)?, in_reset(device)?);
    let refused = Err(PostError::WrongState { state: QpState::RESET });
    assert_eq!((a.recv(1, &[]), a.post(2, Op::Send, &[])), (refused, refused));
    connect(&a.qp, &b.qp)?;
    exchange(&mut a, &mut b)?;
    exchange(&mut b, &mut a)
}

fn raw_send_after_an_abort_is_flushed(device: &Device) -> Result<()> {
    let (mut a, b) = Raw::pair(device)?;
    let target = Guarded::blank(b.pd(), 8)?;
    a.qp.abort()?;
    a.post_inline(1, Op::Write(target.target()), b"aborted")?;
    if has(a.pd(), Features::ERROR_IS_FINAL) {
        a.stays_quiet();
    } else {
        assert_eq!(a.fails(1), Status::FLUSHED);
    }
    target.assert_untouched();
    Ok(())
}

fn reset_drops_queued_work_for_good(device: &Device) -> Result<()> {
    // A wiped slot that went out would read as a write, which this setup turns into a failure.
    let setup = Setup::patient().depth(7).options(|options| options.access = Access::empty());
    let (mut a, mut b) = Raw::pair_with(device, &setup)?;
    let dropped = Guarded::blank(a.pd(), 8)?;
    for round in 0..5u8 {
        for _ in 0..3 {
            a.post_inline(1, Op::Send, b"dropped")?;
            a.recv(2, dropped.all())?;
        }
        a.stays_quiet();
        for end in [&a, &b] {
            end.qp.modify(&only_state(QpState::RESET))?;
            end.qp.init(&setup.options)?;
        }
        connect(&a.qp, &b.qp)?;
        let deliver = |from: &mut Raw, to: &mut Raw| -> Result<()> {
            let sink = Guarded::blank(to.pd(), 8)?;
            to.recv(3, sink.all())?;
            from.post_inline(4, Op::Send, &[round])?;
            from.succeeds(4);
            to.succeeds(3);
            sink.assert_holds(&[round]);
            Ok(())
        };
        deliver(&mut a, &mut b)?;
        deliver(&mut b, &mut a)?;
    }
    dropped.assert_untouched();
    Ok(())
}

fn safe_level_cannot_reset(device: &Device) -> Result<()> {
    let (mut a, mut b) = Safe::pair(device)?;
    assert_error(a.qp.modify(&only_state(QpState::RESET)), ErrorKind::InvalidState, &["RESET"]);
    exchange(&mut a, &mut b)
}

fn state_that_the_device_changed_is_named(device: &Device) -> Result<()> {
    let (mut a, _b) =
        Raw::pair_with(device, &Setup::default().options(|options| options.rnr_retries = 0))?;
    a.post(1, Op::Send, &[])?;
    a.fails(1);
    assert_enters_error_state(&a.qp);
    assert_error(a.qp.modify(&only_state(QpState::RTS)), ErrorKind::InvalidState, &["from ERR"]);
    Ok(())
}
