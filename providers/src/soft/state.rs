//! A queue pair's attributes. Which changes are legal is checked above the provider.

use crate::contract::{QpAttributes, QpState};

/// Applies the attributes that are set.
pub(crate) fn merge(kept: &mut QpAttributes, change: &QpAttributes) {
    if change.state == Some(QpState::RESET) {
        *kept = QpAttributes::default();
    }
    macro_rules! overwrite {
        ($($field:ident),*) => {
            // No `..`, so that a new attribute cannot be forgotten here.
            let QpAttributes { $($field),* } = change;
            $(kept.$field = $field.or(kept.$field);)*
        };
    }
    overwrite!(
        state,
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
    );
}

/// Whether a queue pair in this state answers its peer.
pub(crate) fn accepts_packets(state: QpState) -> bool {
    (QpState::RTR..QpState::ERR).contains(&state)
}
