//! The control path: beside rdma-core, and at scale. `docs/performance.md` has the method.

mod beside;
mod scale;

use std::env;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["compare", folder, c_library, verbs, rounds] => {
            beside::compare(folder.as_ref(), c_library.as_ref(), verbs.as_ref(), rounds.parse()?)
        }
        [level @ ("raw" | "safe"), device, address] => {
            beside::serve(level, device, address.parse()?)
        }
        ["scale", device, objects, count] => scale::measure(device, objects, count.parse()?),
        [scale::PARTNER, device, count] => scale::follow(device, count.parse()?),
        _ => bail!("run `cargo xtask bench control` or `cargo xtask bench scale`"),
    }
}
