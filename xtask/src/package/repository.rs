//! A git repository of the tree as it is, committed or not.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::process::run_silently;

pub struct Repository(PathBuf);

impl Repository {
    /// Replaces `folder` with one commit of the files under `tree` that git does not ignore.
    pub fn snapshot(tree: &Path, folder: &Path) -> Result<Self> {
        let sh = Shell::new()?;
        sh.remove_path(folder)?;
        sh.change_dir(tree);
        // No signing or hook of the user's applies, and the same files give the same commit.
        sh.set_var("GIT_CONFIG_GLOBAL", "/dev/null");
        for role in ["AUTHOR", "COMMITTER"] {
            for (part, value) in [("NAME", "xtask"), ("EMAIL", ""), ("DATE", "@0 +0000")] {
                sh.set_var(format!("GIT_{role}_{part}"), value);
            }
        }
        run_silently(cmd!(sh, "git init --bare {folder}"))?;
        let git = || cmd!(sh, "git --git-dir {folder} --work-tree .");
        run_silently(git().args(["add", "--all"]))?;
        run_silently(git().args(["commit", "--message", "Snapshot"]))?;
        Ok(Self(folder.into()))
    }

    pub fn url(&self) -> String {
        format!("file://{}", self.0.display())
    }

    pub fn check_out(&self, folder: &Path) -> Result<()> {
        let (sh, url) = (Shell::new()?, self.url());
        run_silently(cmd!(sh, "git clone {url} {folder}"))
    }
}
