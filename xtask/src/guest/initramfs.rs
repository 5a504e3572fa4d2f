//! Packs the guest's first file system. It takes milliseconds, so every run has its own.

use std::fs::{self, File};
use std::io::Write;

use anyhow::{Context, Result};

use super::kernel::Prepared;
use super::script::Script;

const FOLDER: u32 = 0o040_755;
const PROGRAM: u32 = 0o100_755;

/// An unnamed archive that loads `kernel`'s modules, mounts `shares` and runs `command`.
pub fn pack(kernel: &Prepared, shares: &Script, command: &Script) -> Result<File> {
    let archive = tempfile::tempfile()?;
    let add = |name: &str, mode, data: &[u8]| -> Result<()> {
        let header = cpio::NewcBuilder::new(name).mode(mode);
        let mut entry = header.write(&archive, data.len().try_into()?);
        entry.write_all(data)?;
        entry.finish()?;
        Ok(())
    };

    for folder in ["bin", "guest", "modules"] {
        add(folder, FOLDER, &[])?;
    }
    let busybox = fs::read("/bin/busybox").context("cannot read /bin/busybox")?;
    let programs: [(_, &[u8]); 6] = [
        ("bin/busybox", &busybox),
        ("init", include_bytes!("../../guest/init.sh")),
        ("guest/network.sh", include_bytes!("../../guest/network.sh")),
        ("guest/supervise.sh", include_bytes!("../../guest/supervise.sh")),
        ("guest/shares.sh", shares.as_bytes()),
        ("guest/command.sh", command.as_bytes()),
    ];
    for (name, data) in programs {
        add(name, PROGRAM, data)?;
    }
    for module in fs::read_dir(kernel.modules())? {
        let module = module?;
        let name = format!("modules/{}", module.file_name().display());
        add(&name, PROGRAM, &fs::read(module.path())?)?;
    }
    Ok(cpio::newc::trailer(archive)?)
}
