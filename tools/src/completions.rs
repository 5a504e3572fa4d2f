//! `verbs completions`.

use crate::output::say;
use anyhow::Result;
use clap_complete::Shell;

const EXAMPLES: &str = "Examples:
  source <(verbs completions bash)
  verbs completions fish > ~/.config/fish/completions/verbs.fish";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    shell: Shell,
}

pub fn run(options: &Options, mut command: clap::Command) -> Result<()> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "verbs", &mut script);
    say!("{}", str::from_utf8(&script)?.trim_end())
}
