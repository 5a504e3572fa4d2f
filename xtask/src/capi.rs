//! `cargo xtask capi`: links `libibverbs.so.1` and `librdmacm.so.1` from the archive of `capi/`.

use std::env::consts::ARCH;
use std::path::PathBuf;

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::cargo::{self, Folders};
use crate::process::run_silently;

/// The versions of rdma-core 44's libraries, which `pkg-config` users compare with.
const LIBRARIES: [(&str, &str); 2] = [("ibverbs", "1.14.44.0"), ("rdmacm", "1.3.44.0")];

/// What Rust's standard library needs.
const SYSTEM_LIBRARIES: [&str; 5] = ["-lgcc_s", "-lrt", "-lpthread", "-lm", "-ldl"];

/// Builds the archive and links the libraries. It gives their folder.
pub fn build() -> Result<PathBuf> {
    cargo::run(&mut cargo::command("build --release --package rdma-verbs-c"))?;
    link()
}

/// Links the libraries from the archive of the last release build.
pub fn link() -> Result<PathBuf> {
    let Folders { workspace_root, target_directory } = Folders::find()?;
    let (sources, work) = (workspace_root.join("capi"), target_directory.join("capi"));
    let (archive, lib) = (target_directory.join("release/librdma_verbs_c.a"), work.join("lib"));
    let sh = Shell::new()?;
    sh.change_dir(sh.create_dir(&lib)?);

    let jumps = work.join("librdmacm.s");
    sh.write_file(&jumps, jumps_for(&sh.read_file(sources.join("librdmacm.map"))?)?)?;
    // The providers' threads and fork handlers outlive a `dlclose`, hence `nodelete`.
    let options = "-Wl,--gc-sections,--strip-debug,-z,defs,-z,noexecstack,-z,now,-z,nodelete";
    let link = |name: &str| {
        let (file, map) = (format!("lib{name}.so.1"), sources.join(format!("lib{name}.map")));
        cmd!(
            sh,
            "cc -shared {options} -o {file} -Wl,-soname,{file} -Xlinker --version-script={map}"
        )
    };
    let whole = link("ibverbs").arg("-Wl,--whole-archive").arg(archive);
    run_silently(whole.arg("-Wl,--no-whole-archive").args(SYSTEM_LIBRARIES))?;
    run_silently(link("rdmacm").arg(jumps).args(["libibverbs.so.1", "-Wl,-rpath,$ORIGIN"]))?;

    for (name, version) in LIBRARIES {
        run_silently(cmd!(sh, "ln -sf lib{name}.so.1 lib{name}.so"))?;
        sh.write_file(format!("pkgconfig/lib{name}.pc"), package_file(name, version))?;
    }
    Ok(lib)
}

/// Assembly in which each symbol of a version map jumps to its function in `libibverbs.so.1`.
fn jumps_for(map: &str) -> Result<String> {
    let (jump, linkage) = match ARCH {
        "x86_64" => ("jmp", "@PLT"),
        "aarch64" => ("b", ""),
        _ => bail!("the C libraries can be linked for x86_64 and aarch64, but not for {ARCH}"),
    };
    let names = map.lines().filter(|line| line.starts_with(' ')).flat_map(str::split_whitespace);
    let functions = names.map(|name| name.trim_end_matches(';')).map(|name| {
        format!(
            ".globl {name}\n.type {name}, %function\n{name}: {jump} rdma_verbs_cm_{name}{linkage}\n"
        )
    });
    Ok(functions.collect())
}

/// The headers are rdma-core's own, in the compiler's usual folders.
fn package_file(name: &str, version: &str) -> String {
    let requires = if name == "ibverbs" { "" } else { "Requires: libibverbs\n" };
    format!(
        "libdir=${{pcfiledir}}/..\n\nName: lib{name}\nDescription: lib{name} of rdma-verbs\n\
         Version: {version}\n{requires}Libs: -L${{libdir}} -l{name}\n"
    )
}
