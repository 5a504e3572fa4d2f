//! Turns Debian's kernel packages into a cached image and the modules that the guest loads.

use std::fmt;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::ValueEnum;
use xshell::{Shell, cmd};

use crate::apt;
use crate::process::{after_prefix, run_silently};

/// The guest cannot load modules on demand, so this is all that it has.
const MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
    "dummy",
    "sch_netem",
    // rxe and siw ask for their checksums by name when they run.
    "crc32_generic",
    "crc32c_generic",
    "ib_uverbs",
    "ib_umad",
    "rdma_ucm",
    "rdma_rxe",
    "siw",
];

/// A series of Debian 12's kernels.
#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Kernel {
    #[value(name = "6.12")]
    V6_12,
    #[value(name = "6.1")]
    V6_1,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::V6_12 => "6.12",
            Self::V6_1 => "6.1",
        })
    }
}

/// A kernel in the cache.
pub struct Prepared(PathBuf);

impl Prepared {
    /// The file to boot.
    pub fn image(&self) -> PathBuf {
        self.0.join("vmlinuz")
    }

    /// The folder of modules, whose names sort in loading order.
    pub fn modules(&self) -> PathBuf {
        self.0.join("modules")
    }
}

impl Kernel {
    /// The folder of everything that is kept for this series.
    pub(super) fn cache(self) -> Result<PathBuf> {
        let user_cache = dirs::cache_dir().context("no cache folder: set XDG_CACHE_HOME")?;
        let cache = user_cache.join(format!("rdma-verbs/linux-{self}"));
        fs::create_dir_all(&cache).with_context(|| format!("cannot create {}", cache.display()))?;
        Ok(cache)
    }

    /// Finds this kernel in the cache, or builds it there with the tools from [`super::install`].
    pub fn prepare(self) -> Result<Prepared> {
        let cache = self.cache()?;
        let mut recipe = DefaultHasher::new();
        MODULES.hash(&mut recipe);
        let prepared = Prepared(cache.join(format!("{:016x}", recipe.finish())));

        let lock = File::create(cache.join("lock"))?;
        lock.lock()?;
        if !prepared.0.exists() {
            eprintln!("xtask: preparing Linux {self} in {}", cache.display());
            let sh = Shell::new()?;
            let work = cache.join("work");
            // An interrupted run leaves this folder behind, and never half a result.
            sh.remove_path(&work)?;
            sh.change_dir(sh.create_dir(&work)?);
            let result = self.build(&sh).and_then(|built| Ok(fs::rename(built.0, &prepared.0)?));
            sh.remove_path(&work)?;
            result.with_context(|| format!("cannot prepare Linux {self}"))?;
        }
        Ok(prepared)
    }

    fn build(self, sh: &Shell) -> Result<Prepared> {
        apt::refresh_lists()?;
        let newest = match self {
            Self::V6_12 => "linux-image-6.12-amd64",
            Self::V6_1 => "linux-image-amd64",
        };
        let image = apt::dependency(newest, "linux-image-")?;
        let release = image.trim_start_matches("linux-image-");
        let headers = format!("linux-headers-{release}");
        let common = apt::dependency(&headers, "-common")?;
        let kbuild = apt::dependency(&headers, "linux-kbuild-")?;
        let source = format!("linux-source-{self}");

        let work = sh.current_dir();
        let tree = work.join("tree");
        let packages = [&*image, &headers, &common, &kbuild, &source];
        apt::unpack(&packages, &work.join("downloads"), &tree)?;

        let siw = build_siw(sh, &tree.join("usr/src"), &source, &headers, &common)?;
        sh.copy_file(siw, tree.join(format!("lib/modules/{release}/siw.ko")))?;

        let built = Prepared(sh.create_dir("built")?);
        sh.copy_file(tree.join(format!("boot/vmlinuz-{release}")), built.image())?;
        collect_modules(sh, &tree, release, &built.modules())?;
        Ok(built)
    }
}

/// Debian's kernels come without siw, so it is compiled from their source against their headers.
fn build_siw(sh: &Shell, src: &Path, source: &str, headers: &str, common: &str) -> Result<PathBuf> {
    let archive = src.join(format!("{source}.tar.xz"));
    let folder = format!("{source}/drivers/infiniband/sw/siw");
    run_silently(cmd!(sh, "tar -xf {archive} --occurrence {folder}"))?;

    let folder = sh.current_dir().join(folder);
    let jobs = std::thread::available_parallelism()?.to_string();
    // The headers' own Makefile only includes the common one, by the path it has once installed.
    let make = cmd!(sh, "make -j {jobs} -C {src}/{headers} -f {src}/{common}/Makefile M={folder}");
    run_silently(make.args(["CONFIG_RDMA_SIW=m", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]))?;

    let module = folder.join("siw.ko");
    run_silently(cmd!(sh, "strip --strip-debug {module}"))?;
    Ok(module)
}

/// Copies [`MODULES`] and what they depend on to `target`, uncompressed and numbered.
fn collect_modules(sh: &Shell, tree: &Path, release: &str, target: &Path) -> Result<()> {
    run_silently(cmd!(sh, "/sbin/depmod --basedir {tree} {release}"))?;
    let modprobe = cmd!(sh, "/sbin/modprobe -C /dev/null -d {tree} -S {release}");
    let plan = modprobe.args(["--show-depends", "--all"]).args(MODULES);
    let plan = plan.read()?;

    let mut loaded = Vec::new();
    for module in after_prefix(&plan, "insmod ").map(Path::new) {
        if loaded.contains(&module) {
            continue;
        }
        let name = module.file_prefix().context("a module has no name")?;
        let file = format!("{:03}-{}.ko", loaded.len(), name.display());
        let code = cmd!(sh, "xz --decompress --stdout --force {module}").output()?;
        sh.write_file(target.join(file), code.stdout)?;
        loaded.push(module);
    }
    Ok(())
}
