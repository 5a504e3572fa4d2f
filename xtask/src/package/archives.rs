//! Makes the archives that `cargo publish` would upload, and checks what they carry.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::cargo;
use crate::process::run_silently;

const PUBLISHED: [&str; 4] =
    ["rdma-verbs-sys", "rdma-verbs-providers", "rdma-verbs", "rdma-verbs-tools"];

/// Unpacks each published crate into a folder of its name under `parent`, and gives the names.
pub fn unpack(target: &Path, parent: &Path) -> Result<[&'static str; 4]> {
    // The caller builds them, in one go.
    let mut package = cargo::command("package --locked --allow-dirty --no-verify --target-dir");
    cargo::run(package.arg(target).args(PUBLISHED.map(|name| format!("--package={name}"))))?;
    let sh = Shell::new()?;
    for name in PUBLISHED {
        let archive = target.join(format!("package/{name}-{}.crate", env!("CARGO_PKG_VERSION")));
        let folder = sh.create_dir(parent.join(name))?;
        run_silently(cmd!(sh, "tar --strip-components=1 -xf {archive} -C {folder}"))?;
        check_contents(&sh, &folder).with_context(|| format!("the package {name} is not whole"))?;
    }
    Ok(PUBLISHED)
}

fn check_contents(sh: &Shell, folder: &Path) -> Result<()> {
    ensure!(folder.join("README.md").is_file(), "it has no README.md");
    // A checkout without symbolic links has a file that holds only the link's target.
    for (file, words) in [("LICENSE-APACHE", "Apache License"), ("LICENSE-MIT", "hereby granted")] {
        ensure!(sh.read_file(folder.join(file))?.contains(words), "{file} is not that licence");
    }
    check_included_files(sh, folder)
}

/// A build would miss what only tests and doctests include.
fn check_included_files(sh: &Shell, path: &Path) -> Result<()> {
    if path.is_dir() {
        return sh.read_dir(path)?.iter().try_for_each(|entry| check_included_files(sh, entry));
    }
    if path.extension().is_some_and(|extension| extension == "rs") {
        for file in included_files(&sh.read_file(path)?) {
            ensure!(path.with_file_name(file).exists(), "{} includes {file}", path.display());
        }
    }
    Ok(())
}

fn included_files(source: &str) -> impl Iterator<Item = &str> {
    let openings = ["include_str!(\"", "include_bytes!(\"", "#[path = \""].into_iter();
    let tails = openings.flat_map(|opening| source.split(opening).skip(1));
    tails.filter_map(|tail| tail.split('"').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_stayed_in_the_checkout_is_named() -> Result<()> {
        let sh = Shell::new()?;
        let package = sh.create_temp_dir()?;
        sh.change_dir(package.path());
        sh.write_file("src/lib.rs", r#"#[doc = include_str!("../guide.md")] struct Guide;"#)?;
        let error = check_included_files(&sh, package.path()).unwrap_err();
        assert!(error.to_string().ends_with("lib.rs includes ../guide.md"), "{error}");
        sh.write_file("guide.md", "")?;
        check_included_files(&sh, package.path())
    }
}
