//! How the two ends of a session connect, part and connect again.

use crate::fault::demand;
use crate::pump::HANG;
use crate::session::Session;
use crate::tally::Count;
use anyhow::{Context, ensure};
use rdma_verbs::{Endpoint, ErrorKind, Gid, QpType, cm};
use rdma_verbs_tests::Result;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process;
use std::time::{Duration, Instant};

/// The wait for the peer's answer. A disturbance may make a client sit it out.
const ANSWER: Duration = Duration::from_secs(8);

impl Session<'_> {
    pub fn connect(&mut self) -> Result<()> {
        self.replenish()?;
        match (self.role.plan.is_managed, self.role.side) {
            (false, _) => self.swap_endpoints(),
            (true, 0) => self.dial(),
            (true, _) => self.answer(),
        }
        .context("while connecting")?;
        self.role.line.meet()
    }

    /// The multicast group of this end, which no other walk on the machine has.
    pub fn group(&self) -> Gid {
        let [.., high, low] = process::id().to_be_bytes();
        IpAddr::from([239, high, low, (self.role.lane * 2 + self.role.side) as u8]).into()
    }

    fn swap_endpoints(&mut self) -> Result<()> {
        let (plan, line) = (&self.role.plan, self.role.line);
        self.peer.destinations.clear();
        for strand in 0..plan.strands {
            let qp = self.level.handle(strand);
            let peer = Endpoint::from_bytes(&line.swap(qp.endpoint()?.to_bytes())?)?;
            match plan.service {
                QpType::UD => self.peer.destinations.push(qp.destination(&peer)?),
                _ => qp.connect(&peer)?,
            }
            self.tally.note(Count::ConnectByEndpoint);
        }
        if plan.multicasts {
            let (qp, group) = (self.level.handle(0), self.group());
            qp.attach_multicast(group, 0)?;
            self.peer.destinations.push(qp.multicast_destination(Gid(line.swap(group.0)?), 0)?);
        }
        Ok(())
    }

    fn device_name(&self) -> Option<String> {
        Some(self.pd.context().device().name().into())
    }

    /// What each request and each answer carries.
    fn password(&self) -> [u8; 8] {
        self.role.plan.seed.to_le_bytes()
    }

    fn rejects_first(&self) -> bool {
        self.role.plan.seed.is_multiple_of(5)
    }

    fn dial(&mut self) -> Result<()> {
        let (host, port) = (self.role.line.hear::<4>()?, self.role.line.hear()?);
        let address = SocketAddr::from((Ipv4Addr::from(host), u16::from_le_bytes(port)));
        let (mut options, password) = (cm::ResolveOptions::default(), self.password());
        (options.device, options.timeout) = (self.device_name(), ANSWER);
        if self.rejects_first() {
            let qp = self.pd.rc_queue_pair(&*self.pd.context().create_cq(2)?).depth(1).build()?;
            let error = cm::resolve_with(address, &options)?.connect(&qp, &password).err();
            let is_rejected = matches!(error.as_ref().and_then(|error| error.refusal()),
                Some(cm::Refusal::Rejected { private_data, .. }) if private_data.starts_with(&password));
            ensure!(is_rejected, "the request was rejected, but the client learns {error:?}");
        }
        for strand in 0..self.role.plan.strands {
            let route = cm::resolve_with(address, &options)?;
            let connection = route.connect(self.level.handle(strand), &password)?;
            demand!(connection.private_data().starts_with(&password), "the answer's data is wrong");
            self.connections.push(connection);
            self.tally.note(Count::ConnectByManager);
        }
        Ok(())
    }

    fn answer(&mut self) -> Result<()> {
        let (host, mut options) = (self.role.worker.address(), cm::ListenOptions::default());
        options.device = self.device_name();
        let listener = cm::Listener::bind_with((host, 0), &options)?;
        self.role.line.tell(&host.octets())?;
        self.role.line.tell(&listener.local_addr().port().to_le_bytes())?;
        let password = self.password();
        if self.rejects_first() {
            self.next_request(&listener)?.reject(&password)?;
            self.tally.note(Count::Reject);
        }
        for strand in 0..self.role.plan.strands {
            let connection =
                self.next_request(&listener)?.accept(self.level.handle(strand), &password)?;
            self.connections.push(connection);
            self.tally.note(Count::ConnectByManager);
        }
        for connection in &self.connections {
            self.attend(|slice| connection.wait_established(slice))?;
        }
        Ok(())
    }

    /// A request of a session that has ended may still find the port.
    fn next_request(&self, listener: &cm::Listener) -> Result<cm::Request> {
        loop {
            let request = self.attend(|slice| listener.next(slice))?;
            if request.private_data().starts_with(&self.password()) {
                return Ok(request);
            }
        }
    }

    /// Waits for as long as the peer is there.
    fn attend<T>(&self, wait: impl Fn(Duration) -> rdma_verbs::Result<T>) -> Result<T> {
        let start = Instant::now();
        loop {
            match wait(Duration::from_millis(50)) {
                Err(error) if error.kind() == ErrorKind::TimedOut && start.elapsed() < HANG / 2 => {
                    ensure!(!self.role.line.is_dead(), "the peer has left");
                }
                outcome => return Ok(outcome?),
            }
        }
    }

    pub fn disconnect(&mut self) {
        for connection in self.connections.drain(..) {
            connection.disconnect();
            self.tally.note(Count::Disconnect);
        }
    }

    /// Both ends do this between two rounds.
    pub fn reconnect(&mut self) -> Result<()> {
        self.role.line.meet()?;
        match self.role.side {
            0 => self.disconnect(),
            _ => {
                for connection in &self.connections {
                    self.attend(|slice| connection.wait_closed(slice))?;
                }
            }
        }
        self.connections.clear();
        self.abort()?;
        self.ledger.failure = None;
        self.level.reset()?;
        self.tally.note(Count::Reset);
        self.connect()
    }
}
