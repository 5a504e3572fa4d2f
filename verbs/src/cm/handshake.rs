//! A queue pair's part in a handshake: what it offers, and its way to RTS.

use super::link::{End, Link};
use super::service::is_same_device;
use crate::limits::invalid;
use crate::raw::cm::{Id, Message, Parameters, check_private_data};
use crate::{
    ConnectOptions, Device, Error, ErrorKind, Provider, QpAttributes, QpState, QpType,
    QueuePairHandle, Result, Transport,
};

/// A queue pair that is fit to connect.
#[derive(Clone)]
pub(super) struct Applicant {
    pub(super) qp: QueuePairHandle,
    pub(super) options: ConnectOptions,
    pub(super) parameters: Parameters,
    verb: &'static str,
}

/// Why a queue pair did not get to RTS.
enum Stop {
    /// The connection manager no longer knows the peer.
    PeerLeft(Error),
    Device(Error),
}

impl Stop {
    /// The kernel gives `EACCES` to a thread with other credentials, whatever the peer does.
    fn of_manager(error: Error) -> Self {
        let is_local = error.errno() == libc::EACCES || error.kind() == ErrorKind::Exhausted;
        if is_local { Self::Device(error) } else { Self::PeerLeft(error) }
    }
}

impl Applicant {
    pub(super) fn new(
        (verb, message): (&'static str, Message),
        device: &Device,
        qp: &QueuePairHandle,
        private_data: &[u8],
    ) -> Result<Self> {
        let context = qp.pd().context();
        if !is_same_device(context.device(), device) {
            let (own, wanted) = (context.device().name(), device.name());
            let message = format_args!(
                "the queue pair is on {own}, but the connection is on {wanted}; build it from the `context()` of the route or the request"
            );
            return Err(invalid(verb, message));
        }
        if qp.qp_type() != QpType::RC {
            let message =
                format_args!("the queue pair is {:?}, but a connection needs RC", qp.qp_type());
            return Err(Error::new(ErrorKind::Unsupported, verb, message));
        }
        check_private_data(message, device, private_data)?;
        let (options, state) = (qp.connect_options()?, qp.lock(verb)?.state);
        if state != QpState::INIT {
            let message = format_args!(
                "state is {state:?}, but a queue pair connects only from INIT; reset it, or build another"
            );
            return Err(Error::new(ErrorKind::InvalidState, verb, message));
        }
        let limits = context.attributes();
        let parameters = Parameters {
            private_data: private_data.into(),
            qp_number: qp.number(),
            initiator_depth: options.read_depth_within(limits.max_qp_init_rd_atom),
            responder_depth: options.read_depth_within(limits.max_qp_rd_atom),
            retries: options.retries,
            rnr_retries: options.rnr_retries,
            flow_control: true,
            shared_receives: qp.has_shared_recv_queue(),
        };
        Ok(Self { qp: qp.clone(), options, parameters, verb })
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.device().transport() == Transport::IWARP
    }

    fn device(&self) -> &Device {
        self.qp.pd().context().device()
    }

    /// From now on the queue pair fails when the link ends.
    pub(super) fn attach(&self, link: &Link) {
        link.state.with(|state| {
            state.qp = Some(self.qp.downgrade());
            state.repeats_disconnect = !self.is_iwarp();
        });
    }

    /// Takes the queue pair to RTS on the terms of both ends, and has `tell` send them to the peer.
    ///
    /// A peer that has left is no error: the link ends, as it would have a moment later.
    pub(super) fn join(
        mut self,
        link: &Link,
        theirs: &Parameters,
        tell: impl FnOnce(&Id, &Parameters) -> Result<()>,
    ) -> Result<()> {
        let ours = &mut self.parameters;
        ours.initiator_depth = ours.initiator_depth.min(theirs.initiator_depth);
        ours.responder_depth = ours.responder_depth.min(theirs.responder_depth);
        let joined = link.id().map_err(Stop::PeerLeft).and_then(|id| {
            if self.is_iwarp() {
                // Before the accept, as another thread may get a message and reply before that returns.
                id.adopt(&self.qp, &self.parameters).map_err(Stop::of_manager)?;
            } else {
                self.climb(link, &id)?
            }
            tell(&id, &self.parameters).map_err(Stop::of_manager)
        });
        match joined {
            Ok(()) => Ok(()),
            Err(Stop::PeerLeft(cause)) => {
                let explanation = "the peer left during the handshake";
                link.end(End::Local(cause.explain(ErrorKind::Disconnected, explanation)));
                Ok(())
            }
            Err(Stop::Device(error)) => {
                let had_ended = link.id().is_err();
                link.end(End::Local(error.clone()));
                if had_ended { Ok(()) } else { Err(error) }
            }
        }
    }

    /// The connection manager gives the path and the numbers. Rights and timers stay the queue pair's.
    fn climb(&self, link: &Link, id: &Id) -> Result<(), Stop> {
        let given = |state| id.init_qp_attr(state).map_err(Stop::of_manager);
        let (options, ours) = (&self.options, &self.parameters);
        let on_port = QpAttributes { access: None, ..given(QpState::INIT)? };
        let mut ready_to_receive = QpAttributes {
            responder_depth: Some(ours.responder_depth),
            rnr_timer: Some(options.rnr_timer),
            ..given(QpState::RTR)?
        };
        self.adjust_path(&mut ready_to_receive).map_err(Stop::Device)?;
        let ready_to_send = QpAttributes {
            initiator_depth: Some(ours.initiator_depth),
            ack_timeout: Some(options.ack_timeout),
            retries: Some(options.retries),
            rnr_retries: Some(options.rnr_retries),
            ..given(QpState::RTS)?
        };
        let mut tracked = self.qp.lock(self.verb).map_err(Stop::Device)?;
        // After a cancelled attempt the queue pair may be another link's.
        link.id().map_err(Stop::PeerLeft)?;
        [on_port, ready_to_receive, ready_to_send]
            .iter()
            .try_for_each(|step| self.qp.apply(&mut tracked, step))
            .map_err(Stop::Device)
    }

    /// An option that is not at its default overrides what the routing table gave.
    fn adjust_path(&self, attributes: &mut QpAttributes) -> Result<()> {
        let (options, default) = (&self.options, ConnectOptions::default());
        let keep_or = |given: &mut u8, chosen: u8, default: u8| {
            *given = if chosen == default { *given } else { chosen };
        };
        if let Some(path) = &mut attributes.path {
            keep_or(&mut path.service_level, options.service_level, default.service_level);
            if let Some(route) = &mut path.route {
                keep_or(&mut route.hop_limit, options.hop_limit, default.hop_limit);
                keep_or(&mut route.traffic_class, options.traffic_class, default.traffic_class);
            }
        }
        match (options.mtu, attributes.path_mtu) {
            (Some(most), Some(agreed)) if most < agreed => {
                // Packets must be of one size at both ends, and the peer cannot be told.
                if self.device().provider() != Some(Provider::Shm) {
                    let message = format_args!(
                        "mtu is {most}, but the connection manager gave both ends {agreed}; lower the MTU of the client's network interface instead"
                    );
                    return Err(invalid(self.verb, message));
                }
                attributes.path_mtu = Some(most);
            }
            _ => {}
        }
        Ok(())
    }
}
