//! Seeded random sequences of operations, run on rxe and on `shm0` and compared after each step.
//!
//! `allowed.rs` lists how the two may differ. `--nocapture` shows what the sequences reached.

mod allowed;
mod coverage;
mod generate;
mod ledger;
mod pieces;
mod step;
mod twins;
mod world;

use anyhow::Context;
use coverage::Coverage;
use generate::Generator;
use rdma_verbs::raw::SendFlags;
use rdma_verbs::testing::{Limits, Network, TestDevice};
use rdma_verbs::{Device, Features, Provider, Status};
use rdma_verbs_tests::{QUIET, Result, Suite, assert_mentions, cases};
use std::ops::Range;
use std::process::ExitCode;
use step::{Action, Kind, Piece, Request, Step, Temper, Zone, connection};
use twins::Twins;

/// The two run side by side. Each takes seeds until it has reached every operation and error.
const SEEDS: [Range<u64>; 2] = [0..10, 10..20];
const FEWEST_SEEDS: u64 = 4;
const STEPS: usize = 1200;

/// How many steps a failure shows.
const HISTORY: usize = 12;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    for seeds in SEEDS {
        let name = format!("differential/shm0_agrees/seeds_from_{}", seeds.start);
        suite
            .case(name, move |rxe| agree(rxe, &Device::find("shm0")?, seeds.clone()))
            .only(Provider::Rxe);
    }
    cases!(suite:
        test_device_agrees.only(Provider::Shm),
        wrong_status_is_caught,
        lost_write_is_caught,
        refused_post_is_caught,
    );
    suite.run()
}

/// Checks that the two agree, and that the sequences reach every operation and error.
fn agree(reference: &Device, subject: &Device, seeds: Range<u64>) -> Result<()> {
    let mut coverage = Coverage::default();
    for (count, seed) in (0..).zip(seeds) {
        if count >= FEWEST_SEEDS && coverage.missing().is_empty() {
            break;
        }
        let (mut twins, mut generator) = (Twins::new(reference, subject)?, Generator::new(seed));
        let mut steps = Vec::new();
        for number in 0..STEPS {
            let step = steps.push_mut(generator.next(&twins.ledger));
            twins.take(step, &mut coverage).with_context(|| {
                let latest = steps[steps.len().saturating_sub(HISTORY)..].iter();
                let latest: String = latest.map(|step| format!("\n{step:?}")).collect();
                format!("seed {seed} fails at step {number}, the last of these:{latest}")
            })?;
        }
    }
    print!("{coverage}");
    assert_eq!(coverage.missing(), [""; 0], "the sequences never reach these");
    Ok(())
}

/// A test device runs every request from its backlog, and `shm0` most of them as they are posted.
fn test_device_agrees(shm0: &Device) -> Result<()> {
    let device = Network::new().add_device(Limits::default())?;
    SEEDS.into_iter().try_for_each(|seeds| agree(shm0, &device, seeds))
}

/// Why the comparison fails, when a request that is right runs on a test device that is not.
fn complaint(
    reference: &Device,
    limits: Limits,
    kind: Kind,
    spoil: impl Fn(&TestDevice),
) -> Result<String> {
    let subject = Network::new().add_device(limits)?;
    let (mut twins, coverage) = (Twins::new(reference, &subject)?, &mut Coverage::default());
    let post = |id: usize, kind| {
        let piece =
            Piece { zone: Zone::Open, offset: Zone::Open.start() + 8 * id, length: 8, flaw: None };
        let (id, flags) = (id as u64, SendFlags::SIGNALED);
        let request = Request { id, kind, flags, pieces: vec![piece], remote: piece, operand: 1 };
        Step { end: 0, action: Action::Post(vec![request]) }
    };
    for step in connection(0, Temper::Patient).chain([post(1, Kind::Write)]) {
        twins.take(&step, coverage)?;
    }
    spoil(&subject);
    twins.grace = QUIET;
    Ok(twins.take(&post(2, kind), coverage).expect_err("the devices differ").to_string())
}

fn wrong_status_is_caught(reference: &Device) -> Result<()> {
    let spoil = |device: &TestDevice| device.faults().fail_request(1, Status::LOCAL_PROTECTION);
    let complaint = complaint(reference, Limits::default(), Kind::Write, spoil)?;
    assert_mentions(complaint, &["completions or states differ", "LOCAL_PROTECTION"]);
    Ok(())
}

fn lost_write_is_caught(reference: &Device) -> Result<()> {
    let spoil = |device: &TestDevice| device.faults().fail_request(1, Status::SUCCESS);
    let complaint = complaint(reference, Limits::default(), Kind::Write, spoil)?;
    assert_mentions(complaint, &["memory of end 1 differs"]);
    Ok(())
}

fn refused_post_is_caught(reference: &Device) -> Result<()> {
    let mut limits = Limits::default();
    limits.features -= Features::ATOMICS;
    let complaint = complaint(reference, limits, Kind::FetchAdd, |_| {})?;
    assert_mentions(complaint, &["answers differ", "NoAtomics"]);
    Ok(())
}
