//! Checks every size, offset and constant of the crate against the system's C headers, and
//! the kernel's part against those of aarch64.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use libtest_mimic::{Arguments, Failed, Trial};
use rdma_verbs_sys::declare::{IN_KERNEL_HEADERS, IN_VERBS_HEADER, SINCE_LINUX_6_2, checks};

const KERNEL_HEADERS: &[&str] = &[
    "linux/netlink.h",
    "linux/version.h",
    "rdma/ib_user_ioctl_cmds.h",
    "rdma/ib_user_ioctl_verbs.h",
    "rdma/ib_user_verbs.h",
    "rdma/rdma_netlink.h",
    "rdma/rdma_user_cm.h",
    "rdma/rdma_user_ioctl_cmds.h",
    "rdma/rdma_user_rxe.h",
    "rdma/siw-abi.h",
];

/// Lines that look like ABI declarations, yet have nothing in a header to be checked against.
const UNCHECKABLE: &[&str] = &[
    "pub const ABI_VERSION: u64 = 2;",
    "pub const DRIVER_ID: u32 = crate::uverbs::driver_id::RXE;",
    "pub const ABI_VERSION: u64 = 1;",
    "pub const DRIVER_ID: u32 = crate::uverbs::driver_id::SIW;",
    "#[repr(C)] // The kernel reads the attributes straight after the header.",
];

fn main() {
    let kernel = format!(
        "{}#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 2, 0)\n{}#endif\n",
        checks(IN_KERNEL_HEADERS),
        checks(SINCE_LINUX_6_2)
    );
    let native = env::var("CC").unwrap_or_else(|_| "cc".into());
    let kernel_headers = (KERNEL_HEADERS, "linux-libc-dev");
    let verbs_header = (&["infiniband/verbs.h"][..], "libibverbs-dev");
    let mut trials = vec![
        against("kernel_headers", &native, kernel_headers, &kernel),
        against("verbs_header", &native, verbs_header, &checks(IN_VERBS_HEADER)),
        Trial::test("nothing_bypasses_the_record", || {
            find_bypasses(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"))
        }),
    ];
    // Rust lays integers out alike on both. libibverbs' structs also hold a mutex, whose size
    // differs, so only `cargo xtask cross` can check those.
    if cfg!(target_arch = "x86_64") {
        let compiler = "aarch64-linux-gnu-gcc";
        trials.push(against("aarch64_kernel_headers", compiler, kernel_headers, &kernel));
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

/// A trial of `checks` against a package's headers. Without them it is skipped, except in CI.
fn against(name: &str, compiler: &str, (headers, package): (&[&str], &str), checks: &str) -> Trial {
    let mut source = String::from("#include <stddef.h>\n");
    source.extend(headers.iter().map(|header| format!("#include <{header}>\n")));
    let skip = compile(compiler, &source).is_err() && env::var("CI").as_deref() != Ok("true");
    if skip {
        eprintln!("{name} is skipped: it needs `{compiler}` and the headers of {package}");
    }
    source += checks;
    let compiler = compiler.to_owned();
    Trial::test(name, move || compile(&compiler, &source)).with_ignored_flag(skip)
}

fn compile(compiler: &str, source: &str) -> Result<(), Failed> {
    let file = tempfile::Builder::new().suffix(".c").tempfile()?;
    fs::write(&file, source)?;
    let mut words = compiler.split_whitespace();
    let output = Command::new(words.next().unwrap_or("cc"))
        .args(words)
        .arg("-fsyntax-only")
        .arg(file.path())
        .output()
        .map_err(|error| format!("cannot run the C compiler `{compiler}`: {error}"))?;
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

/// Fails on a C layout or a public constant that is declared without the recording macro.
fn find_bypasses(path: &Path) -> Result<(), Failed> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| find_bypasses(&entry?.path()));
    }
    if path.ends_with("declare.rs") {
        return Ok(());
    }
    for line in fs::read_to_string(path)?.lines().map(str::trim) {
        let constant = line.starts_with("pub const ") && !line.starts_with("pub const fn ");
        if (constant || line.starts_with("#[repr(")) && !UNCHECKABLE.contains(&line) {
            return Err(format!("{}: declare `{line}` through `abi!`", path.display()).into());
        }
    }
    Ok(())
}
