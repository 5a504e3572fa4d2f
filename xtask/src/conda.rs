//! Installs peers and tools from conda-forge.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::process::run_silently;

/// The folder in the cache that holds this release. It is installed unless `file` is there.
pub fn install(package: &str, version: &str, file: &str) -> Result<PathBuf> {
    install_together(&[package], version, file)
}

/// Like [`install`], for packages that share a version. The folder is named after the first.
pub fn install_together(packages: &[&str], version: &str, file: &str) -> Result<PathBuf> {
    let package = packages[0];
    let cache = dirs::cache_dir().context("no cache folder: set XDG_CACHE_HOME")?;
    let prefix = cache.join(format!("rdma-verbs/{package}-{version}"));
    if !prefix.join(file).exists() {
        eprintln!("xtask: installing {package} {version}");
        let sh = Shell::new()?;
        let releases = packages.iter().map(|package| format!("{package}={version}"));
        run_silently(cmd!(sh, "micromamba create -y -p {prefix} -c conda-forge {releases...}"))
            .with_context(|| {
                format!("cannot install {package} from conda-forge, which needs micromamba")
            })?;
    }
    Ok(prefix)
}
