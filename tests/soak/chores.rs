//! The control verbs that an end calls in the middle of its traffic, and between rounds.

use crate::fault::demand;
use crate::session::Session;
use crate::tally::Count;
use anyhow::{Context, ensure};
use rdma_verbs::raw::{self, MemoryWindow, WindowType};
use rdma_verbs::{Access, ErrorKind, EventKind, Features, Provider, QpState, Subject};
use rdma_verbs_tests::{End, Result, Safe, exchange, in_forked_child};
use std::thread;
use std::time::Duration;

impl Session<'_> {
    pub fn do_a_chore(&mut self) -> Result<()> {
        let plan = &self.role.plan;
        self.until_chore = self.rng.usize(..plan.requests.max(64) * 4);
        let (strand, depth) = (self.rng.usize(..plan.strands), plan.recv_depth as u32);
        match self.rng.u8(..48) {
            0 => self.fork().context("in a fork")?,
            1..3 => self.churn().context("while making one of everything")?,
            3..10 if plan.has(Features::CQ_RESIZE) => {
                self.level.resize_cq(self.rng.u32(plan.completions()..plan.completions() * 3))?;
                self.tally.note(Count::ResizeCq);
            }
            10..22 if plan.has(Features::SRQ_RESIZE) => {
                let is_done = self.level.resize_srq(self.rng.u32(depth..depth * 3))?;
                self.tally.add(Count::ResizeSrq, is_done);
            }
            22..28 => {
                let is_done = self.level.set_srq_limit(self.rng.u32(..depth))?;
                self.tally.add(Count::SrqLimit, is_done);
            }
            28..38 if plan.has(Features::DRAIN) => self.drain(strand)?,
            38..44 if self.role.test_device().is_some() => self.cut_port(),
            _ => self.query(strand)?,
        }
        Ok(())
    }

    /// Changes what the peer must not be using.
    pub fn tidy(&mut self) -> Result<()> {
        let plan = &self.role.plan;
        let is_idle = plan.is_reliable() && self.memory.window.is_none();
        match self.rng.u8(..8) {
            0 if is_idle => {
                self.memory.register_anew(&self.pd)?;
                self.tally.note(Count::Register);
            }
            1 if is_idle && plan.has(Features::REREGISTER) => {
                self.memory.reregister(&self.pd)?;
                self.tally.note(Count::Reregister);
            }
            2..4 if plan.multicasts => {
                self.level.handle(0).detach_multicast(self.group(), 0)?;
                self.level.handle(0).attach_multicast(self.group(), 0)?;
                self.tally.note(Count::Rejoin);
            }
            _ => {}
        }
        self.take_events()?;
        self.replenish()
    }

    /// Only an end with a context of its own is sure to get the event.
    fn drain(&mut self, strand: usize) -> Result<()> {
        if self.role.end().has_own_context
            && self.role.plan.is_reliable()
            && self.draining.is_none()
        {
            self.level.handle(strand).drain()?;
            self.draining = Some(strand);
        }
        Ok(())
    }

    pub fn take_events(&mut self) -> Result<usize> {
        let mut count = 0;
        while let Some(event) = self.pd.context().try_event()? {
            demand!(event.kind != EventKind::CQ_ERR, "{event}");
            count += 1;
            if let Some(qp) = self.draining.map(|strand| self.level.handle(strand))
                && (event.kind, event.subject)
                    == (EventKind::SQ_DRAINED, Subject::QueuePair(qp.id()))
            {
                qp.resume()?;
                self.draining = None;
                self.tally.note(Count::Drain);
            }
        }
        Ok(count)
    }

    fn query(&mut self, strand: usize) -> Result<()> {
        let state = self.level.handle(strand).state()?;
        ensure!(matches!(state, QpState::RTS | QpState::SQD), "the queue pair is in {state:?}");
        self.pd.context().query_port(1)?;
        self.pd.context().query_gids(1)?;
        self.tally.note(Count::Query);
        Ok(())
    }

    fn cut_port(&mut self) {
        if let Some(device) = self.role.test_device() {
            device.faults().set_port_down(true);
            thread::sleep(Duration::from_millis(self.rng.u64(..40)));
            device.faults().set_port_down(false);
            self.tally.note(Count::LinkDown);
        }
    }

    /// Makes objects beside those in use, and drops them in a random order.
    fn churn(&mut self) -> Result<()> {
        let context = self.pd.context();
        let pd = match self.rng.u8(..3) {
            0 => context.device().open()?.alloc_pd()?,
            1 => context.alloc_pd()?,
            _ => self.pd.clone(),
        };
        let (cq, length) = (pd.context().create_cq(512)?, self.rng.usize(1..20_000));
        let (mut srq, mut qp) = (pd.shared_recv_queue(&cq, 4)?, pd.rc_queue_pair(&cq).build()?);
        let mut pool = pd.buffer_pool(2, length)?;
        srq.post_recv(pool.take()?, 0).map_err(|rejected| rejected.error)?;
        qp.post_recv(pool.take()?, 0).map_err(|rejected| rejected.error)?;
        let mut objects: Vec<Box<dyn Send>> = vec![
            Box::new(pd.rc_queue_pair(&cq).shared_recv_queue(&srq).build()?),
            Box::new(pd.region(length, Access::REMOTE_ALL)?),
            Box::new(pd.frozen(b"frozen", Access::REMOTE_READ)?),
            Box::new(raw::CompletionChannel::create(pd.context())?),
        ];
        if self.role.plan.has(Features::DATAGRAMS) {
            let qp = pd.ud_queue_pair(&cq).build()?;
            objects.push(Box::new(qp.destination(&qp.endpoint()?)?));
            objects.push(Box::new(qp));
        }
        if self.role.plan.has(Features::MEMORY_WINDOWS) {
            objects.push(Box::new(MemoryWindow::alloc(&pd, WindowType::One)?));
        }
        objects.extend([
            Box::new(qp) as _,
            Box::new(srq) as _,
            Box::new(pool) as _,
            Box::new(cq) as _,
        ]);
        self.rng.shuffle(&mut objects);
        self.tally.note(Count::Churn);
        Ok(())
    }

    /// The child is turned away, and drops what it has inherited. On `shm0`, where no link can be
    /// down, it also makes a connection of its own.
    fn fork(&mut self) -> Result<()> {
        let device = self.pd.context().device().clone();
        let connects =
            device.provider() == Some(Provider::Shm) && self.role.test_device().is_none();
        let forked = in_forked_child(&mut *self, |session| {
            let refusal = session.level.handle(0).abort().map_err(|error| error.kind());
            ensure!(refusal == Err(ErrorKind::Forked), "the child's abort gives {refusal:?}");
            session.done.clear();
            session.level.poll(&mut session.done);
            ensure!(session.done.is_empty(), "the child takes completions");
            (session.memory.window, session.memory.grant) = (None, None);
            session.disconnect();
            session.level.close();
            if connects {
                let (mut a, mut b) = Safe::pair(&device)?;
                exchange(&mut a, &mut b)?;
            }
            Ok(())
        });
        demand!(forked.is_ok(), "{:?}", forked.err());
        self.tally.note(Count::Fork);
        Ok(())
    }
}
