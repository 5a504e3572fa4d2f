//! Keeps work in flight for as long as a case wants.

use crate::link::connect_through_a_dam;
use crate::stream::{Dam, FLOOD_BYTES};
use crate::{End, Op, Result, Setup, connect, has};
use rdma_verbs::{Access, Device, Features, PostError};

/// Holds up the first end of a connection with a send that waits for its receive.
///
/// A device without `RNR_RETRY` has no such wait. There the send is a long one, and is stuck in a
/// stream that stays blocked until the release.
pub struct Hold(Option<Dam>);

impl Hold {
    /// Two ends that are connected. `setup` is [patient](Setup::patient).
    pub fn pair<E: End>(device: &Device, setup: &Setup) -> Result<(E, E, Self)> {
        let context = device.open()?;
        let (a, b) = (E::new(context.alloc_pd()?, setup)?, E::new(context.alloc_pd()?, setup)?);
        let dam = if has(a.pd(), Features::RNR_RETRY) {
            connect(a.handle(), b.handle()).map(|()| None)?
        } else {
            Some(connect_through_a_dam(a.handle(), b.handle())?)
        };
        Ok((a, b, Self(dam)))
    }

    /// Posts the send, on the first end.
    pub fn send(&self, a: &mut impl End, id: u64) -> Result<()> {
        self.post_with(a, |a, memory| a.post(id, Op::Send, memory))
    }

    /// Posts its receive, on the second end.
    pub fn recv(&self, b: &mut impl End, id: u64) -> Result<()> {
        self.post_with(b, |b, memory| b.recv(id, memory))
    }

    /// Lets the work go on. Every send must have its receive by now.
    pub fn release(self) {}

    /// The room that the send takes in its queue. siw's ring has its entry back once it has started.
    pub fn room_of_send<E: End>(&self) -> u32 {
        (self.0.is_none() || E::COUNTS_ITS_REQUESTS).into()
    }

    fn post_with<E: End>(
        &self,
        end: &mut E,
        post: impl FnOnce(&mut E, &[rdma_verbs::Region]) -> Result<(), PostError>,
    ) -> Result<()> {
        let flood = self.0.as_ref().map(|_| end.pd().region(FLOOD_BYTES, Access::empty()));
        Ok(post(end, flood.transpose()?.as_slice())?)
    }
}
