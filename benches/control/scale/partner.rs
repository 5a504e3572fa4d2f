//! Queue pairs between two processes, which have equally many and go in step.

use std::env;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Result, ensure};
use rdma_verbs::{Context, Endpoint};

use super::meter::Meter;
use super::queue_pairs::{Buffers, Crowd};

/// The command of the second process.
pub const PARTNER: &str = "partner";

pub fn lead(context: &Context, meter: &Meter) -> Result<()> {
    let (line, far_end) = UnixStream::pair()?;
    let mut partner = Command::new(env::current_exe()?)
        .args([PARTNER, context.device().name(), &meter.count.to_string()])
        .stdin(OwnedFd::from(far_end))
        .spawn()?;
    let outcome = take_part(line, context, meter);
    let status = partner.wait()?;
    outcome?;
    ensure!(status.success(), "the second process has ended with {status}");
    Ok(())
}

pub fn follow(context: &Context, meter: &Meter) -> Result<()> {
    take_part(io::stdin().as_fd().try_clone_to_owned()?.into(), context, meter)
}

fn take_part(line: UnixStream, context: &Context, meter: &Meter) -> Result<()> {
    swap(&line, [0])?;
    let mut crowd = Crowd::create(context, Buffers::Pooled, meter)?;
    swap(&line, [0])?;
    meter.phase("connect", || {
        (0..meter.count).try_for_each(|index| {
            let theirs = swap(&line, crowd.qps[index].endpoint()?.to_bytes())?;
            crowd.listen(index)?;
            crowd.qps[index].connect(&Endpoint::from_bytes(&theirs)?)?;
            swap(&line, [0])?;
            crowd.send(index, index)?;
            crowd.complete(2)
        })
    })?;
    swap(&line, [0])?;
    crowd.close(meter)
}

fn swap<const N: usize>(mut line: &UnixStream, mut bytes: [u8; N]) -> io::Result<[u8; N]> {
    line.write_all(&bytes)?;
    line.read_exact(&mut bytes)?;
    Ok(bytes)
}
