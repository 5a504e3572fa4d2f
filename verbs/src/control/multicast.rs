//! Membership of multicast groups.

use super::QueuePairHandle;
use crate::limits::invalid;
use crate::{Features, Gid, QpType, Result};

impl QueuePairHandle {
    /// Makes a UD queue pair receive a group's datagrams, until it detaches or closes.
    ///
    /// `lid` is the group's LID on InfiniBand, and 0 elsewhere. Attaching twice changes nothing.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, group: Gid, lid: u16) -> Result<()> {
        const VERB: &str = "attach_mcast";
        self.pd().context().require(VERB, Features::MULTICAST)?;
        self.require_type(VERB, QpType::UD)?;
        if !group.to_ip().is_multicast() {
            let message = format_args!("group is {group}, which is no multicast address");
            return Err(invalid(VERB, message));
        }
        let mut tracked = self.lock(VERB)?;
        if !tracked.groups.contains(&(group, lid)) {
            self.provider().set_membership(group, lid, true)?;
            tracked.groups.push((group, lid));
        }
        Ok(())
    }

    /// Leaves a group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, group: Gid, lid: u16) -> Result<()> {
        const VERB: &str = "detach_mcast";
        let mut tracked = self.lock(VERB)?;
        let Some(place) = tracked.groups.iter().position(|joined| *joined == (group, lid)) else {
            let message = format_args!("the queue pair is not attached to {group} with LID {lid}");
            return Err(invalid(VERB, message));
        };
        self.provider().set_membership(group, lid, false)?;
        tracked.groups.swap_remove(place);
        Ok(())
    }

    pub(crate) fn require_type(&self, verb: &'static str, needed: QpType) -> Result<()> {
        match self.qp_type() {
            actual if actual == needed => Ok(()),
            actual => Err(invalid(
                verb,
                format_args!("the queue pair is {actual:?}, but must be {needed:?}"),
            )),
        }
    }
}
