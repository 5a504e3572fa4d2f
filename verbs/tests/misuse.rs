//! Programs that would touch memory in flight, or mix up keys, do not compile.
//!
//! Each program holds one mistake, so that its expected output stays short. After a change of
//! compiler, `TRYBUILD=overwrite` renews that output; check that the errors keep their codes.

#[test]
fn misuse_does_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/misuse/*.rs");
}
