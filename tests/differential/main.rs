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

const SEEDS: Range<u64> = 0..5;
const STEPS: usize = 1200;

/// How many steps a failure shows.
const HISTORY: usize = 12;

fn main() -> ExitCode {
    let mut suite = Suite::default();
    for seed in SEEDS {
        let compare = move |rxe: &Device| {
            let mut coverage = Coverage::default();
            agree(rxe, &Device::find("shm0")?, seed, &mut coverage)?;
            print!("{coverage}");
            Ok(())
        };
        suite.case(format!("differential/shm0_agrees/seed_{seed}"), compare).only(Provider::Rxe);
    }
    cases!(suite:
        sequences_reach_every_operation_and_error.only(Provider::Shm),
        wrong_status_is_caught.except(Provider::Siw),
        lost_write_is_caught.except(Provider::Siw),
        refused_post_is_caught.except(Provider::Siw),
    );
    suite.run()
}

fn agree(reference: &Device, subject: &Device, seed: u64, coverage: &mut Coverage) -> Result<()> {
    let (mut twins, mut generator) = (Twins::new(reference, subject)?, Generator::new(seed));
    let mut steps = Vec::new();
    for number in 0..STEPS {
        let step = steps.push_mut(generator.next(&twins.ledger));
        twins.take(step, coverage).with_context(|| {
            let latest = steps[steps.len().saturating_sub(HISTORY)..].iter();
            let latest: String = latest.map(|step| format!("\n{step:?}")).collect();
            format!("seed {seed} fails at step {number}, the last of these:{latest}")
        })?;
    }
    Ok(())
}

/// A sequence depends only on its seed and on `shm0`, so these are the ones that rxe meets. Here a
/// test device stands in for it, which runs every request from its backlog.
fn sequences_reach_every_operation_and_error(shm0: &Device) -> Result<()> {
    let (device, mut coverage) =
        (Network::new().add_device(Limits::default())?, Coverage::default());
    for seed in SEEDS {
        agree(&device, shm0, seed, &mut coverage)?;
    }
    print!("{coverage}");
    assert_eq!(coverage.missing(), [""; 0], "the sequences never reach these");
    Ok(())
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
    assert_mentions(complaint, &["answers differ", "ATOMICS"]);
    Ok(())
}
