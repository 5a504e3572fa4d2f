//! Requests that fail between two living processes.

use crate::mode::{Mode, cases_in_every_mode};
use crate::peer::{Line, hasty, in_both, is_first, steady};
use rdma_verbs::raw::MemoryRegion;
use rdma_verbs::{Access, Device, QpState, RemoteKey, RemoteRegion, Status};
use rdma_verbs_tests::*;
use std::time::Instant;

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite: remote_access_errors_fail_both_ends, receive_too_short);
    cases!(suite:
        missing_receive_exhausts_the_retries,
        late_receive_is_waited_for,
        abort_flushes_waiting_sends,
        aborted_receiver_flushes_and_falls_silent,
    );
}

#[derive(Clone, Copy)]
enum Flaw {
    Key,
    Range,
    Rights,
    Domain,
    Ended,
}

fn remote_access_errors_fail_both_ends(device: &Device, mode: Mode) -> Result<()> {
    let ops: [fn(RemoteRegion) -> Op; 3] = [Op::Write, Op::Read, |word| Op::FetchAdd(word, 1)];
    in_both(|line| {
        for flaw in [Flaw::Key, Flaw::Range, Flaw::Rights, Flaw::Domain, Flaw::Ended] {
            for op in ops {
                let end = line.connect(device, &steady())?;
                if is_first() { trespass(line, end, op) } else { guard(line, end, mode, flaw) }?;
            }
        }
        Ok(())
    })
}

fn trespass(line: &mut Line, mut end: Safe, op: fn(RemoteRegion) -> Op) -> Result<()> {
    // A good read comes first, so that the requester knows the way to the memory.
    let local = Guarded::blank(end.pd(), 8)?;
    end.post(1, Op::Read(line.offered()?), local.all())?;
    end.succeeds(1);
    local.assert_holds(b"original");
    local.write(0, b"stranger")?;
    line.meet()?;

    let (flawed, good) = (line.offered()?, line.offered()?);
    end.post(2, op(flawed), local.all())?;
    end.post(3, Op::Write(good), local.all())?;
    assert_eq!((end.fails(2), end.fails(3)), (Status::REMOTE_ACCESS, Status::FLUSHED));
    local.assert_holds(b"stranger");
    line.meet()
}

fn guard(line: &mut Line, mut end: Safe, mode: Mode, flaw: Flaw) -> Result<()> {
    let memory = mode.holding(end.pd(), b"original")?;
    let known = memory.register_with(end.pd(), Access::REMOTE_ALL)?;
    let (remote, start) = (known.remote()?, known.remote()?.start());
    end.recv(1, &[])?;
    line.offer(remote)?;
    line.meet()?;

    let elsewhere = memory.register_with(&end.pd().context().alloc_pd()?, Access::REMOTE_ALL)?;
    let local_only = rights_withheld(&end, &memory)?;
    line.offer(match flaw {
        Flaw::Key => RemoteRegion::new(start.address, 8, RemoteKey(start.key.0 ^ 0x54))?,
        // The first word past the guard.
        Flaw::Range => RemoteRegion::new(start.address + 72, 8, start.key)?,
        Flaw::Rights => local_only.remote(),
        Flaw::Domain => elsewhere.remote()?,
        Flaw::Ended => {
            drop(known);
            remote
        }
    })?;
    line.offer(memory.target())?;
    assert_eq!(end.fails(1), Status::FLUSHED);
    assert_eq!(end.qp.state()?, QpState::ERR);
    line.meet()?;
    memory.assert_holds(b"original");
    Ok(())
}

/// A registration that grants peers nothing. Only the raw level tells its remote key.
#[allow(unsafe_code)]
fn rights_withheld(end: &Safe, memory: &Guarded) -> Result<MemoryRegion> {
    // SAFETY: no request names it, and it lets no peer at the memory.
    Ok(unsafe { MemoryRegion::register(end.pd(), memory.as_ptr(), 8, Access::LOCAL_WRITE) }?)
}

fn receive_too_short(device: &Device, mode: Mode) -> Result<()> {
    in_both(|line| {
        for room in [0, 47, 48, 300_000] {
            let mut end: Safe = line.connect(device, &steady())?;
            if is_first() {
                end.post(1, Op::Send, mode.holding(end.pd(), &pattern(1, room + 1))?.all())?;
                assert_eq!(end.fails(1), Status::REMOTE_INVALID_REQUEST);
            } else {
                let sink = mode.blank(end.pd(), room)?;
                end.recv(1, sink.all())?;
                assert_eq!(end.fails(1), Status::LOCAL_LENGTH);
                sink.assert_untouched();
            }
            assert_enters_error_state(&end.qp);
            line.meet()?;
        }
        Ok(())
    })
}

fn missing_receive_exhausts_the_retries(device: &Device) -> Result<()> {
    in_both(|line| {
        for retries in [0, 6] {
            let setup = steady().options(|options| options.rnr_retries = retries);
            let mut end: Safe = line.connect(device, &setup)?;
            if is_first() {
                let start = Instant::now();
                end.post_inline(1, Op::Send, b"unwanted")?;
                assert_eq!(end.fails(1), Status::RNR_RETRY_EXCEEDED);
                assert!(start.elapsed() >= setup.options.rnr_timer.duration() * retries.into());
            }
            line.meet()?;
            assert_eq!(end.qp.state()?, if is_first() { QpState::ERR } else { QpState::RTS });
        }
        Ok(())
    })
}

fn late_receive_is_waited_for(device: &Device) -> Result<()> {
    let bytes = pattern(1, 9000);
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        if is_first() {
            end.post(1, Op::Send, Guarded::holding(end.pd(), &bytes)?.all())?;
            end.stays_quiet();
            line.meet()?;
            // It does not poll, so its device's thread has to send.
            line.meet()?;
            end.succeeds(1);
        } else {
            let sink = Guarded::blank(end.pd(), bytes.len())?;
            line.meet()?;
            end.recv(1, sink.all())?;
            end.succeeds(1);
            sink.assert_holds(&bytes);
            line.meet()?;
        }
        Ok(())
    })
}

fn abort_flushes_waiting_sends(device: &Device) -> Result<()> {
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        if is_first() {
            (0..5).try_for_each(|id| end.post_inline(id, Op::Send, b"held"))?;
            end.qp.abort()?;
            (0..5).for_each(|id| assert_eq!(end.fails(id), Status::FLUSHED));
        }
        line.meet()?;
        if !is_first() {
            let sink = Guarded::blank(end.pd(), 8)?;
            end.recv(1, sink.all())?;
            end.stays_quiet();
            sink.assert_untouched();
        }
        line.meet()
    })
}

fn aborted_receiver_flushes_and_falls_silent(device: &Device) -> Result<()> {
    in_both(|line| {
        let mut end: Safe = line.connect(device, &hasty())?;
        let memory = Guarded::blank(end.pd(), 100)?;
        if !is_first() {
            (0..5).try_for_each(|id| end.recv(id, memory.all()))?;
            end.qp.abort()?;
            (0..5).for_each(|id| assert_eq!(end.fails(id), Status::FLUSHED));
        }
        line.meet()?;
        if is_first() {
            end.post(1, Op::Send, Guarded::holding(end.pd(), &pattern(1, 100))?.all())?;
            assert_eq!(end.fails(1), Status::RETRY_EXCEEDED);
        }
        line.meet()?;
        memory.assert_untouched();
        Ok(())
    })
}
