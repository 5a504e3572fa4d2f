//! A peer that speaks `ibv_rc_pingpong`'s handshake, and then does what a case tells it to.

use anyhow::Result;
use rdma_verbs::{
    Buffer, CompletionQueue, ConnectOptions, Device, Endpoint, Gid, GidEntry, QueuePair,
};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(30);
const ADDRESS_LEN: usize = 52;
/// The tools' default.
pub const SIZE: usize = 4096;

pub struct Impostor {
    qp: QueuePair,
    sent: CompletionQueue,
    received: CompletionQueue,
    entry: GidEntry,
}

impl Impostor {
    pub fn new(device: &Device) -> Result<Self> {
        let context = device.open()?;
        let (pd, entry) = (context.alloc_pd()?, context.select_gid(1, None)?);
        let (sent, received) = (context.create_cq(1)?, context.create_cq(1)?);
        let mut options = ConnectOptions::default();
        options.gid = Some(entry.gid);
        let mut qp =
            pd.rc_queue_pair(&sent).recv_cq(&received).depth(1).options(options).build()?;
        qp.post_recv(pd.buffer(SIZE)?, 0)?;
        Ok(Self { qp, sent, received, entry })
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let Endpoint { lid, qp_number, psn, .. } = self.qp.endpoint()?;
        let gid = u128::from_be_bytes(self.entry.gid.0);
        Ok(format!("{lid:04x}:{qp_number:06x}:{psn:06x}:{gid:032x}\0").into())
    }

    pub fn join(&self, port: u16) -> Result<()> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
        stream.write_all(&self.address()?)?;
        self.connect(&mut stream)?;
        Ok(stream.write_all(b"done\0")?)
    }

    /// Like the C server, it allows the client no byte more than the handshake's.
    pub fn accept(&self, listener: &TcpListener) -> Result<()> {
        let (mut stream, _) = listener.accept()?;
        self.connect(&mut stream)?;
        stream.write_all(&self.address()?)?;
        let mut word = [0; ADDRESS_LEN];
        let length = stream.read(&mut word)?;
        assert_eq!(&word[..length], b"done\0");
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Buffer> {
        let completion = self.received.wait_one(TIMEOUT)?;
        completion.result()?;
        Ok(completion.into_buffer().expect("a buffer was posted"))
    }

    /// Sends the next message back, as `change` leaves it.
    pub fn echo(&mut self, change: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut message = self.receive()?;
        change(&mut message);
        self.qp.post_recv(self.qp.pd().buffer(SIZE)?, 0)?;
        self.qp.post_send(message, 0)?;
        // A peer that has just failed its check may not acknowledge.
        self.sent.wait_one(TIMEOUT)?;
        Ok(())
    }

    fn connect(&self, stream: &mut TcpStream) -> Result<()> {
        let mut message = [0; ADDRESS_LEN];
        stream.read_exact(&mut message)?;
        let text = str::from_utf8(&message)?;
        let field = |range: std::ops::Range<usize>| u128::from_str_radix(&text[range], 16);
        let gid = (Gid(field(19..51)?.to_be_bytes()), self.entry.gid_type);
        let mut peer = Endpoint::new(field(5..11)? as u32, field(12..18)? as u32, [gid]);
        peer.lid = field(0..4)? as u16;
        Ok(self.qp.connect(&peer)?)
    }
}
