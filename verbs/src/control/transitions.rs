//! Which state follows which, and the attributes that each step takes.
//!
//! These are the InfiniBand rules, as Linux applies them in `ib_modify_qp_is_ok`.

use crate::limits::invalid;
use crate::{Error, ErrorKind, QpAttributes, QpState, QpType, Result};

#[derive(Clone, Copy)]
struct Step {
    required: &'static [&'static str],
    optional: &'static [&'static str],
}

/// Whether a service has an attribute at all. Apart from that, the steps are the same for all.
fn has(qp_type: QpType, attribute: &str) -> bool {
    match attribute {
        "port" | "pkey_index" | "send_psn" | "awaits_drain" => true,
        "qkey" => qp_type == QpType::UD,
        "access" | "path" | "path_mtu" | "dest_qp_number" | "recv_psn" => qp_type != QpType::UD,
        _ => qp_type == QpType::RC,
    }
}

fn step(from: QpState, to: QpState) -> Option<Step> {
    use QpState as S;
    let (required, optional): (&[_], &[_]) = match (from, to) {
        (S::RESET, S::INIT) => (&["port", "pkey_index", "access", "qkey"], &[]),
        (S::INIT, S::INIT) => (&[], &["port", "pkey_index", "access", "qkey"]),
        (S::INIT, S::RTR) => (
            &["path", "path_mtu", "dest_qp_number", "recv_psn", "responder_depth", "rnr_timer"],
            &["pkey_index", "access", "qkey"],
        ),
        (S::RTR, S::RTS) => (
            &["send_psn", "initiator_depth", "ack_timeout", "retries", "rnr_retries"],
            &["access", "rnr_timer", "qkey"],
        ),
        (S::RTS | S::SQD, S::RTS) => (&[], &["access", "rnr_timer", "qkey"]),
        (S::SQD, S::SQD) => (
            &[],
            &[
                "port",
                "pkey_index",
                "access",
                "path",
                "initiator_depth",
                "responder_depth",
                "ack_timeout",
                "retries",
                "rnr_timer",
                "rnr_retries",
                "qkey",
            ],
        ),
        (S::RESET, S::ERR) => return None,
        (S::RTS, S::SQD) => (&[], &["awaits_drain"]),
        (S::SQE, S::RTS) => (&[], &["access", "qkey"]),
        (_, S::RESET | S::ERR) => (&[], &[]),
        _ => return None,
    };
    Some(Step { required, optional })
}

/// The names of the attributes that are set, without `state`.
fn given(attributes: &QpAttributes) -> impl Iterator<Item = &'static str> + Clone {
    macro_rules! presence {
        ($($field:ident),*) => {{
            // No `..`, so that a new attribute cannot be forgotten here.
            let QpAttributes { state: _, $($field),* } = attributes;
            [$((stringify!($field), $field.is_some())),*]
        }};
    }
    presence!(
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
        rnr_retries,
        qkey,
        awaits_drain
    )
    .into_iter()
    .filter_map(|(name, is_set)| is_set.then_some(name))
}

pub(super) fn check(qp_type: QpType, from: QpState, attributes: &QpAttributes) -> Result<()> {
    let to = attributes.state.unwrap_or(from);
    let Some(Step { required, optional }) = step(from, to) else {
        let reachable: Vec<_> = (0..=QpState::ERR.0)
            .map(QpState)
            .filter(|next| *next != from && step(from, *next).is_some())
            .filter_map(QpState::name)
            .collect();
        let reachable = reachable.join(" or ");
        let message = format_args!(
            "state cannot go from {from:?} to {to:?}; from {from:?} it can go to {reachable}"
        );
        return Err(Error::new(ErrorKind::InvalidState, "modify_qp", message));
    };
    let given = given(attributes);
    let foreign = given.clone().filter(|name| !has(qp_type, name));
    refuse_any(from, to, &format!("of a {qp_type:?} queue pair does not take"), foreign)?;
    let required_here = required.iter().copied().filter(|name| has(qp_type, name));
    let missing = required_here.filter(|name| !given.clone().any(|set| set == *name));
    refuse_any(from, to, "needs", missing)?;
    let extra = given.filter(|name| !required.contains(name) && !optional.contains(name));
    refuse_any(from, to, "does not take", extra)
}

fn refuse_any(
    from: QpState,
    to: QpState,
    problem: &str,
    names: impl Iterator<Item = &'static str>,
) -> Result<()> {
    match names.collect::<Vec<_>>().as_slice() {
        [] => Ok(()),
        names => Err(invalid(
            "modify_qp",
            format_args!("{from:?} to {to:?} {problem} {}", names.join(", ")),
        )),
    }
}
