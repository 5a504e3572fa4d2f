//! What the libraries export, beside Debian's. `capi/src/abi` has the test of their layouts.

use crate::libraries::{NAMES, folder};
use anyhow::Result;
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{run, system};
use rdma_verbs_tests::{Suite, cases};
use std::collections::BTreeSet;
use std::path::Path;

pub fn add(suite: &mut Suite) {
    cases!(suite: are_those_of_debian.only(Provider::Shm));
}

/// The soname, and each symbol that a program can link to, with its version and its kind.
fn interface(library: &Path) -> Result<BTreeSet<String>> {
    let mut objdump = system("objdump --dynamic-syms --private-headers");
    objdump.arg(library);
    let listing = run(objdump)?.succeeded()?;
    let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["SONAME", name] => Some(name.to_owned()),
        // A version in brackets serves only programs that were linked before 2007.
        [_, "g" | "w", kind, section, _, version, name]
            if section != "*UND*" && !version.starts_with('(') =>
        {
            Some(format!("{name}@{version} {kind}"))
        }
        _ => None,
    };
    Ok(listing.lines().filter_map(entry).collect())
}

fn are_those_of_debian(_: &Device) -> Result<()> {
    for name in NAMES {
        let debians = run(system(&format!("cc -print-file-name={name}")))?.succeeded()?;
        let theirs = interface(debians.trim().as_ref())?;
        let (private, ours): (BTreeSet<_>, BTreeSet<_>) = (interface(&folder()?.join(name))?
            .into_iter())
        .partition(|symbol| symbol.contains("@RDMA_VERBS_PRIVATE "));
        assert!(theirs.len() > 60 && theirs.contains(name), "{theirs:?}");
        let differences: Vec<_> = ours.symmetric_difference(&theirs).collect();
        assert!(differences.is_empty(), "only one {name} has {differences:?}");
        let has_marker = private.contains("rdma_verbs_c_library@RDMA_VERBS_PRIVATE DO");
        assert_eq!(has_marker, name == "libibverbs.so.1");
    }
    Ok(())
}
