//! Many registrations.
#![allow(unsafe_code)]

use anyhow::Result;
use rdma_verbs::raw::MemoryRegion;
use rdma_verbs::{Access, Context};

use super::meter::Meter;

const ACCESS: Access = Access::LOCAL_WRITE.union(Access::REMOTE_WRITE);
const BYTES: usize = 256;

pub fn of_own_memory(context: &Context, meter: &Meter) -> Result<()> {
    let (pd, mut memory) = (context.alloc_pd()?, vec![1u8; meter.count * BYTES]);
    // SAFETY: the memory outlives the registrations, and no peer learns their keys.
    let register =
        |part: &mut [u8]| unsafe { MemoryRegion::register(&pd, part.as_mut_ptr(), BYTES, ACCESS) };
    let all = meter.phase("register", || {
        Ok(memory.chunks_mut(BYTES).map(register).collect::<Result<Vec<_>, _>>()?)
    })?;
    meter.phase("close", || Ok(all.into_iter().try_for_each(MemoryRegion::deregister)?))
}

pub fn of_regions(context: &Context, meter: &Meter) -> Result<()> {
    let pd = context.alloc_pd()?;
    let all = meter.phase("register", || {
        Ok((0..meter.count).map(|_| pd.region(BYTES, ACCESS)).collect::<Result<Vec<_>, _>>()?)
    })?;
    meter.phase("close", || {
        drop(all);
        Ok(())
    })
}
