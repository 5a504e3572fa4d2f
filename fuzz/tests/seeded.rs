//! A short, seeded run of every parser's check.

use fastrand::Rng;
use libtest_mimic::{Arguments, Trial};
use rdma_verbs_fuzz::parsers::{ALL, Check};
use std::panic::catch_unwind;
use std::process::ExitCode;

const INPUTS: usize = 1000;

/// Mostly zeros, which leave a valid message as it is.
fn input(random: &mut Rng) -> Vec<u8> {
    let (longest, rarity) = (4 << random.u32(..8), 1 << random.u32(..7));
    let length = random.usize(..=longest);
    let byte = |at| match at < 2 && random.bool() || random.u32(..rarity) == 0 {
        true => [random.u8(..8), random.u8(..), 0xff][random.usize(..3)],
        false => 0,
    };
    (0..length).map(byte).collect()
}

fn try_inputs(check: Check) {
    let mut random = Rng::with_seed(1);
    let inputs = (0..INPUTS).map(|_| input(&mut random));
    let is_taken = |bytes: &Vec<u8>| {
        catch_unwind(|| check(bytes)).unwrap_or_else(|_| panic!("the input was {bytes:?}"))
    };
    let taken = inputs.filter(is_taken).count();
    assert!(taken >= INPUTS / 200, "only {taken} inputs got past the parser's first checks");
}

fn main() -> ExitCode {
    let trials = ALL.iter().map(|&(name, check)| {
        Trial::test(name, move || {
            try_inputs(check);
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
