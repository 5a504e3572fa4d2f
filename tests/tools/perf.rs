//! `verbs perf` on a kernel device. The tool's own tests cover the rest, on `shm0`.

use crate::programs::{run, verbs};
use rdma_verbs::Device;
use rdma_verbs_tests::{Result, Suite};

pub fn add(suite: &mut Suite) {
    for (operation, sizes) in
        [("send", "1,5003"), ("write", "1,5003"), ("read", "1,5003"), ("atomic", "8")]
    {
        for (name, flags, iterations) in [
            ("lat", "lat --idle-qps 2", 20),
            ("bw", "bw -r 2 --foreign", 20),
            ("lists", "bw -l 3 -q 2 -b", 80),
        ] {
            suite.case(format!("tools/perf/{operation}/{name}"), move |device| {
                verified(device, &format!("{operation} {flags}"), sizes, iterations)
            });
        }
    }
}

fn verified(device: &Device, test: &str, sizes: &str, iterations: u64) -> Result<()> {
    let line = format!("perf {test} --loopback --verify -n 20 -s {sizes} -d {}", device.name());
    let table = run(verbs(&line)?)?.succeeded()?;
    let first_two = |line: &str| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
    let expected: Vec<_> = sizes.split(',').map(|size| format!("{size} {iterations}")).collect();
    assert_eq!(table.lines().skip(1).map(first_two).collect::<Vec<_>>(), expected, "{table}");
    Ok(())
}
