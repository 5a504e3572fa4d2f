//! UC connections between processes.

use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::eventually;
use crate::peer::{Line, Peer};
use nix::sys::signal::Signal;
use rdma_verbs::service::Uc;
use rdma_verbs::{CompletionQueue, Device, QpState, QueuePair, RemoteKey, RemoteRegion, Status};
use rdma_verbs_tests::*;

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite: connection_outlives_its_losses);
}

const LENGTH: usize = 1000;

fn join(line: &mut Line, device: &Device) -> Result<(QueuePair<Uc>, CompletionQueue)> {
    let pd = device.open()?.alloc_pd()?;
    let cq = pd.context().create_cq(128)?;
    let qp = pd.uc_queue_pair(&cq).build()?;
    line.join(&qp)?;
    Ok((qp, cq))
}

fn connection_outlives_its_losses(device: &Device, mode: Mode) -> Result<()> {
    let mut peer = Peer::start(|line| {
        let (mut qp, mut cq) = join(line, device)?;
        let (written, received) = (mode.blank(qp.pd(), LENGTH)?, mode.blank(qp.pd(), LENGTH)?);
        line.offer(written.target())?;
        line.hear()?;
        written.assert_untouched();
        assert_eq!((qp.state()?, qp.pd().context().try_event()?), (QpState::RTS, None));
        qp.post_recv(received.all()[0].clone(), 1)?;
        qp.post_recv(received.slice(..LENGTH - 1)?, 2)?;
        line.tell(&[])?;
        assert_eq!(next_completion(&mut cq).result()?, LENGTH);
        eventually("a write lands", || Ok(written.to_vec() == pattern(2, LENGTH)))?;
        line.tell(&[])?;
        assert_eq!(
            next_completion(&mut cq).result().map_err(|error| error.status()),
            Err(Status::LOCAL_LENGTH)
        );
        received.assert_holds(&pattern(1, LENGTH));
        line.swap(&[]).map(drop)
    })?;
    let (mut qp, mut cq) = join(&mut peer, device)?;
    let (target, pd) = (peer.offered()?, qp.pd().clone());
    let mut run = |seed, to: Option<RemoteRegion>| {
        let source = buffer_of(&pd, &pattern(seed, LENGTH))?;
        match to {
            Some(to) => qp.post_write(source, to, 0),
            None => qp.post_send(source, 0),
        }?;
        anyhow::Ok(next_completion(&mut cq).result().map(drop)?)
    };
    let start = target.start();
    run(0, None)?;
    run(0, Some(RemoteRegion::new(start.address, target.len(), RemoteKey(start.key.0 ^ 2))?))?;
    peer.swap(&[])?;
    run(1, None)?;

    peer.stop()?;
    (0..3).try_for_each(|_| run(3, Some(target)))?;
    peer.signal(Signal::SIGCONT)?;
    eventually("a write gets through", || {
        run(2, Some(target)).and_then(|()| peer.has_message(QUIET))
    })?;
    peer.hear()?;
    run(4, None)?;
    peer.hear()?;
    peer.kill()?;
    run(5, Some(target))
}
