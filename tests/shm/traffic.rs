//! Much work at once: contention, long streams and many queue pairs.

use crate::counter::calls_in;
use crate::mode::{Mode, cases_in_every_mode};
use crate::observe::eventually;
use crate::peer::{in_both, is_first, steady};
use rdma_verbs::{Device, Inline, Opcode};
use rdma_verbs_tests::*;
use std::collections::HashSet;
use std::thread;
use std::time::Duration;

pub fn add(suite: &mut Suite) {
    cases_in_every_mode!(suite:
        steady_traffic_never_allocates,
        contended_atomics_add_up,
        slow_receiver_gets_a_long_stream_in_order,
    );
    cases!(suite: thousand_queue_pairs_on_one_queue_all_deliver);
}

fn steady_traffic_never_allocates(device: &Device, mode: Mode) -> Result<()> {
    /// Longer than the lease, so that the next request has to renew it.
    const PAUSE: Duration = Duration::from_millis(600);
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady().depth(8))?;
        let (bytes, pd) = (pattern(1, 1000), end.pd().clone());
        let (source, old) = (mode.holding(&pd, &bytes)?, mode.blank(&pd, 8)?);
        let [received, written, fetched] = [(); 3].map(|()| mode.blank(&pd, bytes.len()).unwrap());
        let (short, word) = (mode.blank(&pd, 8)?, mode.holding(&pd, &[0; 8])?);
        line.offer(written.target())?;
        line.offer(word.target())?;
        let (far, far_word) = (line.offered()?, line.offered()?);
        let mut rounds = |count| {
            for _ in 0..count {
                end.post(0, Op::Send, source.all())?;
                end.post_inline(0, Op::SendImm(1), b"in cell")?;
                end.post(0, Op::Write(far), source.all())?;
                end.post(0, Op::Read(far), fetched.all())?;
                end.post(0, Op::FetchAdd(far_word, 1), old.all())?;
                // These come last, so that sends often wait in the backlog.
                end.recv(0, received.all())?;
                end.recv(0, short.all())?;
                let mut due = 7;
                eventually("the round ends", || {
                    for completion in end.cq.poll().take(due) {
                        completion.result()?;
                        due -= 1;
                    }
                    Ok(due == 0)
                })?;
            }
            anyhow::Ok(())
        };
        // The first request to each registration maps it.
        rounds(1)?;
        let (calls, outcome) = calls_in(|| {
            rounds(50)?;
            thread::sleep(PAUSE);
            rounds(50)
        });
        outcome?;
        assert_eq!(calls, 0, "calls to the allocator");
        line.meet()?;
        [received, written, fetched].iter().for_each(|memory| memory.assert_holds(&bytes));
        short.assert_holds(b"in cell");
        word.assert_holds(&101u64.to_ne_bytes());
        Ok(())
    })
}

/// The first process owns the word, and adds to it through a queue pair of its own for as long as
/// the second does.
fn contended_atomics_add_up(device: &Device, mode: Mode) -> Result<()> {
    const BURST: usize = 32;
    /// The second process counts in the upper half of the word.
    const UPPER: u64 = 1 << 32;
    let bursts = if mode == Mode::Library { 3000 } else { 20 };
    // It returns how many adds it made. Each must find all the earlier ones.
    let add_burst = |end: &mut Safe, olds: &Guarded, word, step: u64, made: u64| {
        for index in 0..BURST {
            end.post(0, Op::FetchAdd(word, step), &[olds.slice(8 * index..8 * index + 8)?])?;
        }
        for index in 0..BURST {
            end.succeeds(0);
            assert_eq!(olds.load(8 * index)? / step % UPPER, made + index as u64);
        }
        anyhow::Ok(made + BURST as u64)
    };
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        let (olds, mut made) = (mode.blank(end.pd(), 8 * BURST)?, 0);
        if is_first() {
            let word = mode.holding(end.pd(), &[0; 8])?;
            let mut own = Safe::new(end.pd().clone(), &steady())?;
            own.qp.connect(&own.qp.endpoint()?)?;
            line.offer(word.target())?;
            while made == 0 || !line.has_message(Duration::ZERO)? {
                made = add_burst(&mut own, &olds, word.target(), 1, made)?;
            }
            word.assert_holds(&(bursts * BURST as u64 * UPPER + made).to_ne_bytes());
        } else {
            let word = line.offered()?;
            for _ in 0..bursts {
                made = add_burst(&mut end, &olds, word, UPPER, made)?;
            }
        }
        line.meet()
    })
}

fn slow_receiver_gets_a_long_stream_in_order(device: &Device, mode: Mode) -> Result<()> {
    const DEPTH: u64 = 64;
    const ROOM: usize = 128;
    let count = if mode == Mode::Bounced { 2000 } else { 10_000 };
    // Messages that travel in cells mix with those that do not.
    let message = |number: u64| pattern(number, number as usize * 37 % ROOM);
    in_both(|line| {
        let mut end: Safe = line.connect(device, &steady())?;
        let slots = mode.blank(end.pd(), DEPTH as usize * ROOM)?;
        let slot =
            |number, length| slots.slice((number % DEPTH) as usize * ROOM..)?.slice(..length);
        for number in 0..count + DEPTH {
            if let Some(oldest) = number.checked_sub(DEPTH) {
                let Report { length, imm, .. } = end.succeeds(oldest);
                if !is_first() {
                    assert_eq!(imm, Some(oldest as u32));
                    assert_bytes(&slot(oldest, length)?.to_vec(), &message(oldest));
                }
            }
            if number >= count {
                continue;
            } else if is_first() {
                let bytes = message(number);
                let source = slot(number, bytes.len())?;
                source.write(0, &bytes)?;
                end.post(number, Op::SendImm(number as u32), &[source])?;
            } else {
                if number % 500 == 0 {
                    thread::sleep(Duration::from_millis(10));
                }
                end.recv(number, &[slot(number, ROOM)?])?;
            }
        }
        end.stays_quiet();
        slots.assert_guards_intact();
        line.meet()
    })
}

fn thousand_queue_pairs_on_one_queue_all_deliver(device: &Device) -> Result<()> {
    const COUNT: usize = 1000;
    in_both(|line| {
        let pd = device.open()?.alloc_pd()?;
        let mut cq = pd.context().create_cq(2 * COUNT as u32)?;
        let (builder, mut pool) = (steady().depth(1).builder(&pd, &cq), pd.buffer_pool(COUNT, 8)?);
        let mut qps = (0..COUNT).map(|_| builder.build()).collect::<Result<Vec<_>, _>>()?;
        for qp in &qps {
            qp.connect(&line.swap_endpoints(qp)?)?;
        }
        // All at once, then a few while the others are idle, then all again.
        for stride in [1, 97, 1] {
            let mut due = HashSet::new();
            for (tag, qp) in (0u64..).zip(&mut qps).step_by(stride) {
                qp.post_recv(pool.take()?, tag)?;
            }
            line.meet()?;
            for (tag, qp) in (0u64..).zip(&mut qps).step_by(stride) {
                qp.post_send(Inline(&tag.to_ne_bytes()), tag)?;
                due.extend([(qp.id(), tag, false), (qp.id(), tag, true)]);
            }
            for completion in take_completions(&mut cq, due.len()) {
                completion.result()?;
                let (tag, is_receive) = (completion.tag(), completion.opcode() == Opcode::RECV);
                assert!(due.remove(&(completion.queue_pair(), tag, is_receive)), "{completion:?}");
                assert!(!is_receive || completion.bytes() == tag.to_ne_bytes(), "{completion:?}");
            }
        }
        // In step, so that neither process has long to wait for the other's end.
        qps.into_iter().try_for_each(|_closed| line.meet())
    })
}
