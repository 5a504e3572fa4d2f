//! `verbs perf` on a kernel device. The tool's own tests cover the rest, on `shm0`.

use rdma_verbs::{Device, Features, Provider};
use rdma_verbs_tests::programs::{run, verbs};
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
            suite
                .case(format!("tools/perf/{operation}/{name}"), move |device| {
                    verified(device, &format!("{operation} {flags}"), sizes, iterations)
                })
                .needs(if operation == "atomic" { Features::ATOMICS } else { Features::empty() });
        }
    }
    suite.case("tools/perf/defaults", defaults).only(Provider::Siw);
}

fn verified(device: &Device, test: &str, sizes: &str, iterations: u64) -> Result<()> {
    let line = format!("perf {test} --loopback --verify -n 20 -s {sizes} -d {}", device.name());
    let table = run(verbs(&line)?)?.succeeded()?;
    let first_two = |line: &str| line.split_whitespace().take(2).collect::<Vec<_>>().join(" ");
    let expected: Vec<_> = sizes.split(',').map(|size| format!("{size} {iterations}")).collect();
    assert_eq!(table.lines().skip(1).map(first_two).collect::<Vec<_>>(), expected, "{table}");
    Ok(())
}

/// Without `--verify` rounds are long, and a sender that outran its receiver would end the connection.
fn defaults(device: &Device) -> Result<()> {
    for test in ["send lat -D 0.3", "send bw -D 0.3", "send bw -s 8 -r 4 -n 100", "write bw -D 0.3"]
    {
        let table =
            run(verbs(&format!("perf {test} --loopback -d {}", device.name()))?)?.succeeded()?;
        assert_eq!(table.lines().count(), 2, "{table}");
    }
    Ok(())
}
