//! UD queue pairs, and the ways to name a destination.

use crate::optional::*;
use rdma_verbs::raw::{HEADER_LEN, QpOptions, SendOperation};
use rdma_verbs::service::Ud;
use rdma_verbs::{
    Completion, CompletionQueue, ConnectOptions, Destination, Device, Inline, PostError, QpType,
    QueueLimits, QueuePair, Request,
};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        payload_and_sender_come_apart_on_every_gid,
        raw_receive_starts_with_the_header,
        origin_stays_with_its_datagram,
        only_the_right_qkey_gets_through,
        one_packet_is_the_limit,
        short_receive_harms_no_later_datagram,
        destination_may_go_before_its_datagram,
    );
}

/// A UD queue pair on a context of its own.
pub struct Station {
    pub qp: QueuePair<Ud>,
    sent: CompletionQueue,
    arrived: CompletionQueue,
}

impl Station {
    pub fn open(device: &Device) -> rdma_verbs::Result<Self> {
        Self::open_with(device, |_| {})
    }

    fn open_with(
        device: &Device,
        change: impl FnOnce(&mut ConnectOptions),
    ) -> rdma_verbs::Result<Self> {
        let context = device.open()?;
        let (sent, arrived) = (context.create_cq(8)?, context.create_cq(8)?);
        let builder = context.alloc_pd()?.ud_queue_pair(&sent).recv_cq(&arrived).depth(8);
        Ok(Self {
            qp: builder.options(Setup::default().options(change).options).build()?,
            sent,
            arrived,
        })
    }

    pub fn way_to(&self, other: &Self) -> Result<Destination> {
        Ok(self.qp.destination(&other.qp.endpoint()?)?)
    }

    /// Posts a receive for `length` bytes.
    pub fn expect(&mut self, length: usize) -> Result<()> {
        let buffer = self.qp.pd().buffer(length)?;
        Ok(self.qp.post_recv(buffer, 0)?)
    }

    pub fn send(&mut self, bytes: &[u8], to: &Destination) -> Result<()> {
        let buffer = buffer_of(self.qp.pd(), bytes)?;
        self.qp.post_send_to(buffer, to, 0)?;
        assert_eq!(next_completion(&mut self.sent).result()?, bytes.len());
        Ok(())
    }

    /// The next datagram, which must be `bytes`.
    #[track_caller]
    pub fn receives(&mut self, bytes: &[u8]) -> Completion {
        let datagram = next_completion(&mut self.arrived);
        assert_eq!(datagram.result().expect("the receive must succeed"), bytes.len());
        assert_bytes(datagram.bytes(), bytes);
        datagram
    }
}

/// In the guest rxe has an IPv4, an IPv6 and a link-local GID.
fn payload_and_sender_come_apart_on_every_gid(device: &Device) -> Result<()> {
    let context = device.open()?;
    supported!(context, DATAGRAMS, Station::open(device));
    for entry in context.query_gids(1)? {
        let open = || Station::open_with(device, |options| options.gid = Some(entry.gid));
        let (mut client, mut server) = (open()?, open()?);
        let (question, answer) = (pattern(1, 333), pattern(2, 77));
        // Neither receive has a byte to spare.
        server.expect(question.len())?;
        client.expect(answer.len())?;

        let (way, message) = (client.way_to(&server)?, buffer_of(client.qp.pd(), &question)?);
        client.qp.post(Request::send(message).to(&way).with_imm(IMM), 0)?;
        let datagram = server.receives(&question);
        assert_eq!((datagram.queue_pair(), datagram.imm()), (server.qp.id(), Some(IMM)));
        let sender = datagram.sender().expect("a datagram has a sender");
        // A path by LID alone shows no GID.
        let gid = way.address_handle().path().route.map(|_| entry.gid);
        assert_eq!((sender.qp_number, sender.gid), (client.qp.number(), gid));

        server.send(&answer, &server.qp.reply_to(&sender)?)?;
        let reply = client.receives(&answer);
        assert_eq!(reply.sender().map(|sender| sender.qp_number), Some(server.qp.number()));
        assert_eq!(reply.imm(), None);
    }
    Ok(())
}

fn raw_receive_starts_with_the_header(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (pd, options) = (context.alloc_pd()?, QpOptions::new(QpType::UD, QueueLimits::default()));
    let mut server = supported!(context, DATAGRAMS, raw_end(&pd, &options));
    let mut client = Station::open(device)?;
    let question = pattern(1, 100);
    let sink = Guarded::blank(&pd, HEADER_LEN + question.len())?;
    server.recv(1, sink.all())?;
    client.expect(6)?;
    client.send(&question, &client.qp.destination(&server.qp.endpoint()?)?)?;

    let success = raw_completion(&mut server.cq, 1).result()?;
    assert_eq!(success.byte_len as usize, sink.len());
    let received = sink.to_vec();
    let (header, payload) = received.split_first_chunk().expect("there is a header");
    assert_bytes(payload, &question);
    sink.assert_guards_intact();

    let way_back = server.qp.reply_to(&success.sender(header))?;
    let answer = Guarded::holding(&pd, b"answer")?;
    let operation = SendOperation::SendTo { to: way_back.target(), imm: Some(IMM) };
    post_raw(&mut server, 2, operation, answer.all())?;
    server.succeeds(2);
    assert_eq!(client.receives(b"answer").imm(), Some(IMM));

    let refused = server.post(3, Op::Send, answer.all());
    assert_eq!(refused, Err(PostError::WrongService { qp_type: QpType::UD }));
    Ok(())
}

fn only_the_right_qkey_gets_through(device: &Device) -> Result<()> {
    const QKEY: u32 = 0x0102_0304;
    let open = || Station::open_with(device, |options| options.qkey = QKEY);
    let (mut client, mut server) = (supported!(device.open()?, DATAGRAMS, open()), open()?);
    let path = client.way_to(&server)?.address_handle().clone();
    let number = server.qp.number();
    server.expect(16)?;
    server.expect(16)?;
    client.send(b"wrong", &path.destination(number, QKEY + 1)?)?;
    client.send(b"right", &path.destination(number, QKEY)?)?;
    client.send(b"the sender's own", &path.destination(number, 1 << 31)?)?;
    server.receives(b"right");
    server.receives(b"the sender's own");
    Ok(())
}

fn one_packet_is_the_limit(device: &Device) -> Result<()> {
    let context = device.open()?;
    let mut client = supported!(context, DATAGRAMS, Station::open(device));
    let mut server = Station::open(device)?;
    let limit = context.query_port(1)?.active_mtu.bytes().expect("the MTU is known");
    let (way, bytes) = (client.way_to(&server)?, pattern(1, limit as usize + 1));

    let too_long = buffer_of(client.qp.pd(), &bytes)?;
    let refused = refusal(client.qp.post_send_to(too_long, &way, 0));
    assert_eq!(refused, PostError::MessageTooLong { length: bytes.len() as u64, limit });
    for message in [&bytes[1..], &[]] {
        server.expect(bytes.len())?;
        let region = Guarded::holding(client.qp.pd(), message)?;
        client.qp.post_send_to(region.clone(), &way, 0)?;
        server.receives(message);
    }
    Ok(())
}

/// Devices either drop a datagram that does not fit, or fail its receive. None may cut it short.
fn short_receive_harms_no_later_datagram(device: &Device) -> Result<()> {
    let mut client = supported!(device.open()?, DATAGRAMS, Station::open(device));
    let mut server = Station::open(device)?;
    let (way, sink) = (client.way_to(&server)?, Guarded::blank(server.qp.pd(), 100)?);
    let fitting = pattern(2, 100);
    server.qp.post_recv(sink.clone(), 0)?;
    client.send(&pattern(1, 101), &way)?;
    client.send(&fitting, &way)?;
    match next_completion(&mut server.arrived).result() {
        Ok(length) => {
            assert_eq!(length, fitting.len());
            sink.assert_holds(&fitting);
        }
        Err(_) => sink.assert_guards_intact(),
    }
    // rxe may fail the queue pair by itself, but the library must not.
    if device.provider() != Some(rdma_verbs::Provider::Rxe) {
        assert_eq!(server.qp.state()?, rdma_verbs::QpState::RTS);
        server.qp.post_recv(sink.clone(), 0)?;
    }
    Ok(())
}

fn destination_may_go_before_its_datagram(device: &Device) -> Result<()> {
    let mut client = supported!(device.open()?, DATAGRAMS, Station::open(device));
    let mut server = Station::open(device)?;
    let foreign = server.way_to(&client)?;
    assert_eq!(
        refusal(client.qp.post_send_to(Inline(b"?"), &foreign, 0)),
        PostError::ForeignDestination
    );

    // More rounds than the queue has slots.
    for round in 0..20u8 {
        server.expect(1)?;
        let way = client.way_to(&server)?;
        let mut batch = client.qp.batch();
        batch.post_send_to(Inline(&[round]), &way, 0)?;
        drop(way);
        batch.submit();
        next_completion(&mut client.sent).result()?;
        server.receives(&[round]);
    }
    Ok(())
}

#[allow(unsafe_code)]
fn origin_stays_with_its_datagram(device: &Device) -> Result<()> {
    use rdma_verbs::raw::{self, Origin, SendRequest};
    let mut sender = supported!(device.open()?, DATAGRAMS, Station::open(device));
    let mut end = Raw::open(device, &Setup::default())?;
    end.qp.connect(&end.qp.endpoint()?)?;
    let sink = [end.pd().region(HEADER_LEN, rdma_verbs::Access::empty())?];
    let (sink, options) = (end.lend(&sink), QpOptions::new(QpType::UD, QueueLimits::default()));
    let mut ud = raw::QueuePair::create(end.pd(), &end.cq, &end.cq, &options)?;
    ud.init(&ConnectOptions::default())?;
    let mut next_origin = || {
        let deadline = std::time::Instant::now() + PATIENCE;
        loop {
            if let Some(completion) = end.cq.poll().next() {
                return completion.result().map(|success| success.origin);
            }
            assert!(std::time::Instant::now() < deadline, "nothing completes");
            std::thread::yield_now();
        }
    };

    // SAFETY: the memory was lent.
    unsafe { ud.post_recv(0, &sink) }?;
    let way = sender.qp.destination(&ud.endpoint()?)?;
    sender.qp.post_send_to((), &way, 0)?;
    assert_eq!(next_origin()?.qp_number, sender.qp.number());
    // SAFETY: they have no memory.
    unsafe {
        end.qp.post_recv(1, &[])?;
        end.qp.post_send(SendRequest::send(2, &[]))?;
    }
    assert_eq!([next_origin()?, next_origin()?], [Origin::default(); 2]);
    Ok(())
}
