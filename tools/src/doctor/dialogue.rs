//! How the two ends of a test keep in step. Both say something, and then both listen.
//!
//! After the greeting, every frame has 1,024 bytes: a kind, a big-endian length, that many bytes,
//! and zeros.

use super::report::describe;
use crate::link::{Link, Role};
use anyhow::{Context, Result, bail, ensure};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

const MAGIC: &[u8; 7] = b"RDOCTOR";
const VERSION: u8 = 1;
const FRAME: usize = 1024;
const BODY: usize = FRAME - 3;
const PASSED: u8 = b'+';
const FAILED: u8 = b'-';

/// The longest that either end waits for the device. Retries run out well before it.
pub const DEVICE_PATIENCE: Duration = Duration::from_secs(10);

type Frame = [u8; FRAME];

/// The peer's stage failed, in these words of the peer's.
#[derive(Debug, thiserror::Error)]
#[error("at the other end: {0}")]
pub struct PeerFailed(pub String);

pub struct Dialogue {
    pub role: Role,
    carrier: Carrier,
}

enum Carrier {
    Tcp(Link),
    Threads(Sender<Frame>, Receiver<Frame>),
}

impl Dialogue {
    pub fn over(link: Link) -> Self {
        Self { role: link.role, carrier: Carrier::Tcp(link) }
    }

    /// The client's and the server's, for two threads.
    pub fn pair() -> [Self; 2] {
        let [(to_server, from_client), (to_client, from_server)] =
            [(); 2].map(|()| mpsc::channel());
        [
            Self { role: Role::Client, carrier: Carrier::Threads(to_server, from_server) },
            Self { role: Role::Server, carrier: Carrier::Threads(to_client, from_client) },
        ]
    }

    /// Makes sure that the peer is a doctor of this version, and says where it is.
    pub fn greet(&self) -> Result<String> {
        let Carrier::Tcp(link) = &self.carrier else { return Ok("this process".into()) };
        link.send(&[MAGIC.as_slice(), &[VERSION]].concat())?;
        let greeting: [u8; 8] = link.receive().context("no greeting came")?;
        let [magic @ .., version] = greeting;
        ensure!(
            magic == *MAGIC,
            "the peer is not `verbs doctor`: it began with \"{}\"",
            greeting.escape_ascii()
        );
        ensure!(
            version == VERSION,
            "the peer speaks version {version} of the test, and this end version {VERSION}; run \
             the same release at both ends"
        );
        Ok(format!("{} answers on TCP", link.peer))
    }

    /// Tells the peer how a step went here, and fails if it failed at either end.
    pub fn agree<T>(&self, outcome: Result<T>) -> Result<T> {
        Ok(self.swap(outcome, |_| Vec::new())?.0)
    }

    /// Like [`agree`](Self::agree), and each end learns the bytes that the other makes of its value.
    pub fn swap<T>(
        &self,
        outcome: Result<T>,
        to_bytes: impl FnOnce(&T) -> Vec<u8>,
    ) -> Result<(T, Vec<u8>)> {
        let theirs = self.exchange(match &outcome {
            Ok(value) => encode(PASSED, &to_bytes(value)),
            Err(error) => encode(FAILED, describe(error).as_bytes()),
        });
        Ok((outcome?, decode(&theirs?)?))
    }

    fn exchange(&self, frame: Frame) -> Result<Frame> {
        match &self.carrier {
            Carrier::Tcp(link) => {
                link.send(&frame)?;
                link.receive_within(link.timeout + DEVICE_PATIENCE)
            }
            Carrier::Threads(sender, receiver) => {
                sender.send(frame)?;
                Ok(receiver.recv()?)
            }
        }
    }
}

/// Only a reason can be too long, and loses its end.
fn encode(kind: u8, body: &[u8]) -> Frame {
    let length = body.len().min(BODY);
    let mut frame = [0; FRAME];
    frame[0] = kind;
    frame[1..3].copy_from_slice(&(length as u16).to_be_bytes());
    frame[3..][..length].copy_from_slice(&body[..length]);
    frame
}

fn decode(frame: &Frame) -> Result<Vec<u8>> {
    let [kind, high, low, rest @ ..] = frame;
    match (*kind, rest.get(..u16::from_be_bytes([*high, *low]).into())) {
        (PASSED, Some(body)) => Ok(body.into()),
        (FAILED, Some(body)) => bail!(PeerFailed(String::from_utf8_lossy(body).into())),
        _ => bail!("the peer sent garbage: \"{}\"", frame[..16].escape_ascii()),
    }
}
