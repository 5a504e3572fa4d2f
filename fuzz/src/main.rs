//! libFuzzer, on the parser that `RDMA_VERBS_FUZZ` names.
#![allow(unexpected_cfgs, reason = "`cargo xtask fuzz` sets it")]
#![cfg_attr(fuzzing, no_main)]

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    use rdma_verbs_fuzz::parsers::{ALL, Check};
    static CHECK: std::sync::LazyLock<Check> = std::sync::LazyLock::new(|| {
        let wanted = std::env::var("RDMA_VERBS_FUZZ").expect("RDMA_VERBS_FUZZ names a parser");
        ALL.iter().find(|(name, _)| *name == wanted).expect("there is such a parser").1
    });
    CHECK(bytes);
});

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this build has no fuzzer; run `cargo xtask fuzz`")
}
