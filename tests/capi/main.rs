//! Debian's unmodified programs on `libibverbs.so.1` and `librdmacm.so.1` of `cargo xtask capi`.

mod contract;
mod debian;
mod libraries;
mod pyverbs;
mod registration;
mod roce;
mod symbols;

fn main() -> std::process::ExitCode {
    let mut suite = rdma_verbs_tests::Suite::default();
    contract::add(&mut suite);
    debian::add(&mut suite);
    pyverbs::add(&mut suite);
    roce::add(&mut suite);
    symbols::add(&mut suite);
    if !libraries::are_built() && std::env::var("CI").as_deref() != Ok("true") {
        eprintln!("the C libraries are not built; `cargo xtask test` builds and tests them");
        suite.ignore();
    }
    registration::add(&mut suite);
    suite.run()
}
