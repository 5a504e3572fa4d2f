//! The stages up to a connection: by endpoints, or on iWARP through the connection manager.

use super::Options;
use super::dialogue::{DEVICE_PATIENCE, Dialogue};
use super::end::End;
use crate::link::Role;
use crate::manager::listen_on;
use anyhow::{Context as _, Result, bail};
use rdma_verbs::{ConnectOptions, Context, Device, Endpoint, Features, cm, diagnosis};
use std::net::SocketAddr;

/// An offer is one of these bytes, and then an endpoint's bytes or an address as text.
const ENDPOINT: u8 = b'E';
const ADDRESS: u8 = b'A';

/// TCP cuts iWARP's messages to size, so both ends take this for the MTU.
const STREAM_MTU: usize = 4096;

/// What an end has prepared before it hears of the other.
enum Prepared {
    Endpoint(Box<End>, Endpoint),
    Listener(cm::Listener),
}

pub struct Offers {
    context: Context,
    ours: Prepared,
    theirs: Vec<u8>,
}

/// How this end will reach the other.
pub enum Route {
    Endpoint(Box<End>, Endpoint),
    Dial(Box<cm::Route>),
    Answer(cm::Listener),
}

/// Listens on the address of the device's port.
pub fn listen(context: &Context, port: u8) -> Result<cm::Listener> {
    listen_on(context.device().name(), diagnosis::ip_address(context, port)?)
}

fn prepare(options: &Options, device: rdma_verbs::Result<Device>) -> Result<(Context, Prepared)> {
    let context = device?.open()?;
    // The connection manager brings a context of its own. Even so, this shows a limit in time.
    let end = End::new(&context, options.path(&context)?)?;
    let prepared = if context.capabilities().features.contains(Features::ENDPOINT_CONNECT) {
        diagnosis::check_port(&context, options.ib_port)?;
        let endpoint = end.qp.endpoint()?;
        Prepared::Endpoint(end.into(), endpoint)
    } else {
        Prepared::Listener(listen(&context, options.ib_port)?)
    };
    Ok((context, prepared))
}

impl Prepared {
    fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Endpoint(_, endpoint) => [&[ENDPOINT], &endpoint.to_bytes()[..]].concat(),
            Self::Listener(listener) => {
                [&[ADDRESS], listener.local_addr().to_string().as_bytes()].concat()
            }
        }
    }
}

impl Offers {
    pub fn swap(
        dialogue: &Dialogue,
        options: &Options,
        device: rdma_verbs::Result<Device>,
    ) -> Result<(Self, String)> {
        let ((context, ours), theirs) =
            dialogue.swap(prepare(options, device), |(_, ours)| ours.to_bytes())?;
        let name = context.device().name().into();
        Ok((Self { context, ours, theirs }, name))
    }

    pub fn match_addresses(self, role: Role) -> Result<(Route, String)> {
        match (self.ours, self.theirs.split_first()) {
            (Prepared::Endpoint(end, ours), Some((&ENDPOINT, bytes))) => {
                let theirs = Endpoint::from_bytes(bytes)?;
                let (from, to) = ours.match_gids(&theirs)?;
                Ok((Route::Endpoint(end, theirs), format!("from {from} to {to}")))
            }
            (Prepared::Listener(listener), Some((&ADDRESS, bytes))) => {
                let peer = str::from_utf8(bytes).ok().and_then(|text| text.parse().ok());
                let peer: SocketAddr = peer.context("the peer's address is garbage")?;
                let detail = format!("from {} to {}", listener.local_addr().ip(), peer.ip());
                if role == Role::Server {
                    return Ok((Route::Answer(listener), detail));
                }
                let mut options = cm::ResolveOptions::default();
                options.device = Some(self.context.device().name().into());
                options.timeout = DEVICE_PATIENCE;
                Ok((Route::Dial(cm::resolve_with(peer, &options)?.into()), detail))
            }
            (_, Some((&(ENDPOINT | ADDRESS), _))) => {
                bail!("only one end's device is iWARP; choose two of the same kind with -d")
            }
            _ => bail!("the peer's offer is garbage"),
        }
    }
}

impl Route {
    /// Gives the connected end and the path's MTU.
    pub fn connect(self) -> Result<((End, usize), String)> {
        let end = match self {
            Self::Endpoint(end, theirs) => {
                end.qp.connect(&theirs)?;
                let mtu = end.qp.query()?.path_mtu.and_then(|mtu| mtu.bytes());
                let mtu = mtu.context("the device reports no MTU")?;
                return Ok(((*end, mtu as usize), format!("with an MTU of {mtu}")));
            }
            Self::Dial(route) => {
                let end = End::new(route.context(), ConnectOptions::default())?;
                route.connect(&end.qp, b"").map_err(rdma_verbs::Error::from)?;
                end
            }
            Self::Answer(listener) => {
                let request = listener.next(DEVICE_PATIENCE)?;
                let end = End::new(request.context(), ConnectOptions::default())?;
                request.accept(&end.qp, b"")?;
                end
            }
        };
        Ok(((end, STREAM_MTU), "through the connection manager".into()))
    }
}
