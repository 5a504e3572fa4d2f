//! Installs and downloads Debian packages.

use std::path::Path;
use std::sync::Once;

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

use crate::process::{after_prefix, run_silently};

/// The one package that an installation may remove: its build from backports conflicts with
/// Debian 12's emulator.
const REMOVABLE: &str = "qemu-utils";

/// Installs those of `packages` that are missing, through `sudo` when not root.
pub fn install(packages: &[&str]) -> Result<()> {
    let sh = Shell::new()?;
    let missing = missing(&sh, packages)
        .with_context(|| format!("this needs Debian 12 with {}", packages.join(" ")))?;
    if missing.is_empty() {
        return Ok(());
    }
    let names = missing.join(" ");
    eprintln!("xtask: installing {names}");
    refresh_lists()?;
    install_missing(&sh, &missing)
        .with_context(|| format!("cannot install packages; as root, run `apt-get install {names}`"))
}

fn missing<'a>(sh: &Shell, packages: &[&'a str]) -> Result<Vec<&'a str>> {
    let format = "${db:Status-Status} ${Package}\n";
    let known = cmd!(sh, "dpkg-query --show --showformat {format}").read()?;
    let installed: Vec<_> = after_prefix(&known, "installed ").collect();
    let packages = packages.iter().copied();
    Ok(packages.filter(|name| !installed.contains(name)).collect())
}

fn install_missing(sh: &Shell, packages: &[&str]) -> Result<()> {
    let install = ["install", "--no-install-recommends"];
    let plan = cmd!(sh, "apt-get --simulate {install...} {packages...}").read()?;
    for package in after_prefix(&plan, "Remv ") {
        ensure!(package == REMOVABLE, "apt would remove {package}");
        eprintln!("xtask: removing {package}, whose version conflicts with the emulator's");
    }
    let apt = apt_get_as_root(sh).args(["--yes", "-o", "DPkg::Lock::Timeout=300"]);
    // Standard output is left to the command that the packages are for.
    apt.args(install).args(packages).ignore_stdout().run()?;
    Ok(())
}

/// Runs `apt-get update`, once in a process.
pub fn refresh_lists() -> Result<()> {
    static REFRESH: Once = Once::new();
    let sh = Shell::new()?;
    REFRESH.call_once(|| {
        // One unreachable third-party source fails the update, though Debian's lists are fine.
        if let Err(error) = apt_get_as_root(&sh).arg("update").ignore_stdout().run() {
            eprintln!("xtask: going on with the package lists as they are: {error}");
        }
    });
    Ok(())
}

fn apt_get_as_root(sh: &Shell) -> Cmd<'_> {
    let env = if nix::unistd::geteuid().is_root() { cmd!(sh, "env") } else { cmd!(sh, "sudo env") };
    env.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]).quiet()
}

/// The first package that `package` depends on whose name contains `part`.
pub fn dependency(package: &str, part: &str) -> Result<String> {
    let sh = Shell::new()?;
    let listing = cmd!(sh, "apt-cache depends {package}")
        .env("LC_ALL", "C")
        .read()
        .with_context(|| format!("apt does not know {package}, a package of Debian 12"))?;
    after_prefix(&listing, "Depends: ")
        .find(|name| name.contains(part))
        .map(str::to_owned)
        .with_context(|| format!("{package} depends on no package named like {part}"))
}

/// Downloads `packages` into the folder `downloads` and unpacks them into `tree`.
/// Nothing is installed.
pub fn unpack(packages: &[&str], downloads: &Path, tree: &Path) -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(sh.create_dir(downloads)?);
    // Its output is shown only on failure: as root it always warns about the folder's owner.
    let download = cmd!(sh, "apt-get -qq -o Acquire::Retries=3 download {packages...}");
    run_silently(download)?;
    for archive in sh.read_dir(".")? {
        run_silently(cmd!(sh, "dpkg-deb --extract {archive} {tree}"))?;
    }
    Ok(())
}
