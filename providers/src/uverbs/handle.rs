//! Ownership of one kernel object.

use super::file::CommandFile;
use crate::contract::Result;
use std::sync::Arc;

/// Sends the command that destroys the object with this id.
type Destroy = fn(&CommandFile, u32) -> Result<()>;

/// Destroys its object when dropped. In a forked child the command is refused, so nothing happens.
pub(super) struct Handle {
    pub(super) file: Arc<CommandFile>,
    pub(super) id: u32,
    destroy: Option<Destroy>,
}

impl Handle {
    pub(super) fn new(file: &Arc<CommandFile>, id: u32, destroy: Destroy) -> Self {
        Self { file: Arc::clone(file), id, destroy: Some(destroy) }
    }

    /// Destroys the object, and tells how that went.
    pub(super) fn destroy(mut self) -> Result<()> {
        self.destroy_once()
    }

    /// Never twice: the kernel gives a freed id to the next new object.
    fn destroy_once(&mut self) -> Result<()> {
        self.destroy.take().map_or(Ok(()), |destroy| destroy(&self.file, self.id))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // An object that refuses to go lasts until its context closes.
        let _ = self.destroy_once();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uverbs::fake;
    use rdma_verbs_sys::uverbs::DeallocPd;
    use std::io::Read;
    use zerocopy::IntoBytes;

    #[test]
    fn an_object_is_destroyed_exactly_once() {
        let (file, mut kernel) = fake::command_file();
        let destroy: Destroy = |file, pd_handle| file.call("dealloc_pd", &DeallocPd { pd_handle });
        Handle::new(&file, 7, destroy).destroy().unwrap();
        drop(Handle::new(&file, 8, destroy));
        drop(file);

        let mut written = Vec::new();
        kernel.read_to_end(&mut written).unwrap();
        let ids: Vec<_> = written.chunks(12).map(|command| &command[8..]).collect();
        assert_eq!(ids, [7u32.as_bytes(), 8u32.as_bytes()]);
    }
}
