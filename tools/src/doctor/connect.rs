//! The stages up to a connection: by endpoints, or on iWARP through the connection manager.

use super::Options;
use super::dialogue::Dialogue;
use super::end::{End, Resources};
use anyhow::{Context as _, Result};
use rdma_verbs::{Device, Endpoint};

/// What this end has prepared.
pub struct Offer {
    end: End,
    ours: Endpoint,
    theirs: Vec<u8>,
}

pub struct Route {
    end: End,
    theirs: Endpoint,
}

impl Offer {
    pub fn swap(
        dialogue: &Dialogue,
        options: &Options,
        device: rdma_verbs::Result<Device>,
    ) -> Result<(Self, String)> {
        let prepare = || -> Result<_> {
            let context = device?.open()?;
            let (resources, qp) = Resources::new(&context, options.path(&context)?)?;
            Ok((qp.endpoint()?, End { qp, resources }))
        };
        let ((ours, end), theirs) = dialogue.swap(prepare(), |(ours, _)| ours.to_bytes().into())?;
        let name = end.qp.pd().context().device().name().into();
        Ok((Self { end, ours, theirs }, name))
    }

    pub fn match_addresses(self, dialogue: &Dialogue) -> Result<(Route, String)> {
        let matched = || -> Result<_> {
            let theirs = Endpoint::from_bytes(&self.theirs)?;
            Ok((theirs, self.ours.match_gids(&theirs)?))
        };
        let (theirs, (from, to)) = dialogue.agree(matched())?;
        Ok((Route { end: self.end, theirs }, format!("from {from} to {to}")))
    }
}

impl Route {
    pub fn connect(self, dialogue: &Dialogue) -> Result<((End, usize), String)> {
        dialogue.agree(self.end.qp.connect(&self.theirs).map_err(Into::into))?;
        let mtu = self.end.qp.query()?.path_mtu.and_then(|mtu| mtu.bytes()).context("no MTU")?;
        Ok(((self.end, mtu as usize), format!("with an MTU of {mtu}")))
    }
}
