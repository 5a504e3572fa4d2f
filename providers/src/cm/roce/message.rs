//! The messages of InfiniBand's connection protocol, with the annex that addresses them by IP.

use crate::cm::Parameters;
use crate::contract::{Gid, Mtu};
use crate::roce::protocol::wire::DEFAULT_PKEY;
use crate::roce::protocol::{Mad, Route};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;

/// The base version, the class of connection management, its version, and the method `Send`.
const PREAMBLE: [u8; 4] = [1, 7, 2, 3];
const HEADER_BYTES: usize = 24;
/// The service id of the TCP port space, less the port.
const TCP_SERVICE: u64 = 0x0106;
/// The peer repeats its messages after 4.096 µs times two to this power: about a second.
const RESPONSE_TIMEOUT: u8 = 18;
const PEER_RETRIES: u8 = 15;

const REQ: u16 = 0x10;
const MRA: u16 = 0x11;
const REJ: u16 = 0x12;
const REP: u16 = 0x13;
const RTU: u16 = 0x14;
const DREQ: u16 = 0x15;
const DREP: u16 = 0x16;

/// A number in a datagram: its first bit, counted from the top of the first byte, and its width.
#[derive(Clone, Copy)]
struct Field(usize, usize);

/// A field of a message, by its byte and bit after the common header, and its width.
const fn at(byte: usize, bit: usize, width: usize) -> Field {
    Field((HEADER_BYTES + byte) * 8 + bit, width)
}

/// Private data runs to the end of the datagram.
const fn from_byte(byte: usize) -> Range<usize> {
    HEADER_BYTES + byte..size_of::<Mad>()
}

impl Field {
    /// The 16 bytes that start with its first.
    fn window(self) -> Range<usize> {
        self.0 / 8..self.0 / 8 + 16
    }

    fn get(self, mad: &Mad) -> u128 {
        let window = mad[self.window()].try_into().expect("it has 16 bytes");
        u128::from_be_bytes(window) << (self.0 % 8) >> (128 - self.1)
    }

    /// The field is still zero. Bits that do not fit are dropped.
    fn put(self, mad: &mut Mad, value: impl Into<u128>) {
        let bits = (value.into() << (128 - self.1) >> (self.0 % 8)).to_be_bytes();
        mad[self.window()].iter_mut().zip(bits).for_each(|(byte, bits)| *byte |= bits);
    }
}

const TRANSACTION: Field = Field(64, 64);
const ATTRIBUTE: Field = Field(128, 16);
const SENDER: Field = at(0, 0, 32);
const RECEIVER: Field = at(4, 0, 32);
const SUBJECT: Field = at(8, 0, 2);
const SERVICE_TIMEOUT: Field = at(9, 0, 5);
const DETAIL_LENGTH: Field = at(9, 0, 7);
const REASON: Field = at(10, 0, 16);
const DETAIL: Field = at(12, 0, 64);
const REJECTION_DATA: Range<usize> = from_byte(84);
const RECEIVER_QP: Field = at(8, 0, 24);

/// The fields that only a request has.
mod req {
    use super::{Field, at};

    pub(super) const PORT_SPACE: Field = at(8, 0, 48);
    pub(super) const SERVER_PORT: Field = at(14, 0, 16);
    pub(super) const RESPONSE_TIMEOUTS: [Field; 2] = [at(43, 0, 5), at(47, 0, 5)];
    pub(super) const TRANSPORT: Field = at(43, 5, 2);
    pub(super) const RETRIES: Field = at(47, 5, 3);
    pub(super) const PKEY: Field = at(48, 0, 16);
    pub(super) const MTU: Field = at(50, 0, 4);
    pub(super) const CM_RETRIES: Field = at(51, 0, 4);
    pub(super) const LIDS: Field = at(52, 0, 32);
    pub(super) const GIDS: [Field; 2] = [at(56, 0, 128), at(72, 0, 128)];
    pub(super) const TRAFFIC_CLASS: Field = at(92, 0, 8);
    pub(super) const HOP_LIMIT: Field = at(93, 0, 8);
    pub(super) const ACK_TIMEOUT: Field = at(95, 0, 5);
    // The head of its private data.
    pub(super) const ANNEX_VERSION: Field = at(140, 0, 8);
    pub(super) const IP_VERSION: Field = at(141, 0, 4);
    pub(super) const CLIENT_PORT: Field = at(142, 0, 16);
    pub(super) const ADDRESSES: [Field; 2] = [at(144, 0, 128), at(160, 0, 128)];
}

/// Where a request or a response keeps its [`Offer`].
struct Layout {
    guid: Field,
    psn: Field,
    qp_number: Field,
    initiator_depth: Field,
    responder_depth: Field,
    rnr_retries: Field,
    flow_control: Field,
    shared_receives: Field,
    private_data: Range<usize>,
}

const IN_REQUEST: Layout = Layout {
    guid: at(16, 0, 64),
    psn: at(44, 0, 24),
    qp_number: at(32, 0, 24),
    initiator_depth: at(39, 0, 8),
    responder_depth: at(35, 0, 8),
    rnr_retries: at(50, 5, 3),
    flow_control: at(43, 7, 1),
    shared_receives: at(51, 4, 1),
    private_data: from_byte(176),
};

const IN_RESPONSE: Layout = Layout {
    guid: at(28, 0, 64),
    psn: at(20, 0, 24),
    qp_number: at(12, 0, 24),
    initiator_depth: at(25, 0, 8),
    responder_depth: at(24, 0, 8),
    rnr_retries: at(27, 0, 3),
    flow_control: at(26, 7, 1),
    shared_receives: at(27, 3, 1),
    private_data: from_byte(36),
};

/// One message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// An answer repeats it.
    pub transaction: u64,
    /// The sender's communication id.
    pub sender: u32,
    /// The receiver's, or 0 if the sender does not know it yet.
    pub receiver: u32,
    /// What it says.
    pub body: Body,
}

/// What a message says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Body {
    /// REQ, for an RC connection in the TCP port space.
    Request(Request),
    /// Any other REQ.
    ForeignRequest,
    /// MRA: the message has come, and its answer may take 4.096 µs times two to this power.
    Wait(Subject, u8),
    /// REJ.
    Reject(Rejection),
    /// REP.
    Response(Offer),
    /// RTU.
    Ready,
    /// DREQ, with the receiver's queue pair number.
    Disconnect(u32),
    /// DREP.
    Disconnected,
}

/// The message that another is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Subject {
    Request,
    Response,
    Other,
}

/// What each end tells of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Its device's GUID.
    pub guid: u64,
    /// The first sequence number that it expects to receive.
    pub psn: u32,
    /// The depths are the sender's own.
    pub parameters: Parameters,
}

/// A client's offer, and the path that it has chosen for both.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Request {
    pub offer: Offer,
    pub client: SocketAddr,
    pub server: SocketAddr,
    pub mtu: Mtu,
    pub traffic_class: u8,
    /// The code of the wait for an acknowledgement.
    pub ack_timeout: u8,
}

/// A refusal, or the withdrawal of a request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rejection {
    /// What is refused.
    pub subject: Subject,
    /// See [`reason`](crate::cm::reason).
    pub reason: u16,
    /// The sender's GUID, by which the kernel finds a request that is withdrawn.
    pub guid: Option<u64>,
    /// Bytes for the peer's program.
    pub private_data: Vec<u8>,
}

impl Message {
    /// The message in a datagram from anyone, if it is one of these. Its private data is padded.
    pub fn parse(mad: &Mad) -> Option<Self> {
        if !mad.starts_with(&PREAMBLE) {
            return None;
        }
        let subject = match SUBJECT.get(mad) {
            0 => Subject::Request,
            1 => Subject::Response,
            _ => Subject::Other,
        };
        let attribute = ATTRIBUTE.get(mad) as u16;
        let body = match attribute {
            REQ => Request::parse(mad).map_or(Body::ForeignRequest, Body::Request),
            MRA => Body::Wait(subject, SERVICE_TIMEOUT.get(mad) as u8),
            REJ => Body::Reject(Rejection {
                subject,
                reason: REASON.get(mad) as u16,
                guid: (DETAIL_LENGTH.get(mad) == 8).then(|| DETAIL.get(mad) as u64),
                private_data: mad[REJECTION_DATA].into(),
            }),
            REP => Body::Response(Offer::parse(mad, &IN_RESPONSE)),
            RTU => Body::Ready,
            DREQ => Body::Disconnect(RECEIVER_QP.get(mad) as u32),
            DREP => Body::Disconnected,
            _ => return None,
        };
        let receiver = if attribute == REQ { 0 } else { RECEIVER.get(mad) as u32 };
        let (transaction, sender) = (TRANSACTION.get(mad) as u64, SENDER.get(mad) as u32);
        Some(Self { transaction, sender, receiver, body })
    }

    /// Its datagram. The private data must fit.
    pub fn to_mad(&self) -> Mad {
        let mut datagram = [0; size_of::<Mad>()];
        let mad = &mut datagram;
        mad[..PREAMBLE.len()].copy_from_slice(&PREAMBLE);
        TRANSACTION.put(mad, self.transaction);
        SENDER.put(mad, self.sender);
        RECEIVER.put(mad, self.receiver);
        let attribute = match &self.body {
            Body::Request(request) => {
                request.write(mad);
                REQ
            }
            Body::ForeignRequest => REQ,
            Body::Wait(subject, timeout) => {
                SUBJECT.put(mad, *subject as u8);
                SERVICE_TIMEOUT.put(mad, *timeout);
                MRA
            }
            Body::Reject(Rejection { subject, reason, guid, private_data }) => {
                SUBJECT.put(mad, *subject as u8);
                REASON.put(mad, *reason);
                DETAIL_LENGTH.put(mad, guid.map_or(0, |_| 8u8));
                DETAIL.put(mad, guid.unwrap_or(0));
                mad[REJECTION_DATA][..private_data.len()].copy_from_slice(private_data);
                REJ
            }
            Body::Response(offer) => {
                offer.write(mad, &IN_RESPONSE);
                REP
            }
            Body::Ready => RTU,
            Body::Disconnect(qp_number) => {
                RECEIVER_QP.put(mad, *qp_number);
                DREQ
            }
            Body::Disconnected => DREP,
        };
        ATTRIBUTE.put(mad, attribute);
        datagram
    }

    /// An answer to it.
    pub(super) fn answer(&self, body: Body) -> Self {
        Self { transaction: self.transaction, sender: self.receiver, receiver: self.sender, body }
    }
}

impl Offer {
    fn parse(mad: &Mad, layout: &Layout) -> Self {
        let parameters = Parameters {
            private_data: mad[layout.private_data.clone()].into(),
            qp_number: layout.qp_number.get(mad) as u32,
            initiator_depth: layout.initiator_depth.get(mad) as u8,
            responder_depth: layout.responder_depth.get(mad) as u8,
            retries: 0,
            rnr_retries: layout.rnr_retries.get(mad) as u8,
            flow_control: layout.flow_control.get(mad) != 0,
            shared_receives: layout.shared_receives.get(mad) != 0,
        };
        Self { guid: layout.guid.get(mad) as u64, psn: layout.psn.get(mad) as u32, parameters }
    }

    fn write(&self, mad: &mut Mad, layout: &Layout) {
        let Self { guid, psn, parameters: own } = self;
        layout.guid.put(mad, *guid);
        layout.psn.put(mad, *psn);
        layout.qp_number.put(mad, own.qp_number);
        layout.initiator_depth.put(mad, own.initiator_depth);
        layout.responder_depth.put(mad, own.responder_depth);
        layout.rnr_retries.put(mad, own.rnr_retries.min(7));
        layout.flow_control.put(mad, own.flow_control);
        layout.shared_receives.put(mad, own.shared_receives);
        let place = &mut mad[layout.private_data.clone()];
        place[..own.private_data.len()].copy_from_slice(&own.private_data);
    }

    /// The parameters as its receiver's event has them.
    pub(super) fn as_heard(&self) -> Parameters {
        let Parameters { initiator_depth, responder_depth, .. } = self.parameters;
        Parameters {
            initiator_depth: responder_depth,
            responder_depth: initiator_depth,
            ..self.parameters.clone()
        }
    }
}

impl Request {
    fn parse(mad: &Mad) -> Option<Self> {
        let kind = [req::PORT_SPACE, req::TRANSPORT, req::ANNEX_VERSION].map(|part| part.get(mad));
        if kind != [TCP_SERVICE.into(), 0, 0] {
            return None;
        }
        let addresses = req::ADDRESSES.map(|address| address.get(mad));
        let [client, server] = match req::IP_VERSION.get(mad) {
            4 => addresses.map(|bits| IpAddr::from(Ipv4Addr::from_bits(bits as u32))),
            6 => addresses.map(|bits| IpAddr::from(Ipv6Addr::from_bits(bits))),
            _ => return None,
        };
        let mut offer = Offer::parse(mad, &IN_REQUEST);
        offer.parameters.retries = req::RETRIES.get(mad) as u8;
        Some(Self {
            offer,
            client: (client, req::CLIENT_PORT.get(mad) as u16).into(),
            server: (server, req::SERVER_PORT.get(mad) as u16).into(),
            mtu: Mtu(req::MTU.get(mad) as u8),
            traffic_class: req::TRAFFIC_CLASS.get(mad) as u8,
            ack_timeout: req::ACK_TIMEOUT.get(mad) as u8,
        })
    }

    fn write(&self, mad: &mut Mad) {
        self.offer.write(mad, &IN_REQUEST);
        req::PORT_SPACE.put(mad, TCP_SERVICE);
        req::SERVER_PORT.put(mad, self.server.port());
        req::RESPONSE_TIMEOUTS.iter().for_each(|field| field.put(mad, RESPONSE_TIMEOUT));
        req::RETRIES.put(mad, self.offer.parameters.retries.min(7));
        req::PKEY.put(mad, DEFAULT_PKEY);
        req::MTU.put(mad, self.mtu.0);
        req::CM_RETRIES.put(mad, PEER_RETRIES);
        // Both are the permissive LID, as on any routed path.
        req::LIDS.put(mad, u32::MAX);
        req::TRAFFIC_CLASS.put(mad, self.traffic_class);
        req::HOP_LIMIT.put(mad, Route::HOP_LIMIT);
        req::ACK_TIMEOUT.put(mad, self.ack_timeout);
        req::IP_VERSION.put(mad, if self.client.is_ipv4() { 4u8 } else { 6 });
        req::CLIENT_PORT.put(mad, self.client.port());
        for (end, ip) in [self.client.ip(), self.server.ip()].into_iter().enumerate() {
            req::GIDS[end].put(mad, u128::from_be_bytes(Gid::from(ip).0));
            match ip {
                IpAddr::V4(ip) => req::ADDRESSES[end].put(mad, ip.to_bits()),
                IpAddr::V6(ip) => req::ADDRESSES[end].put(mad, ip.to_bits()),
            }
        }
    }
}
