//! The teaching programs.

use rdma_verbs::Features;
use rdma_verbs_tests::Suite;
use rdma_verbs_tests::programs::{built, run};

pub fn add(suite: &mut Suite) {
    suite.case("tools/examples/devinfo", |device| {
        let text = run(built("examples/devinfo")?)?.succeeded()?;
        let gid = device.open()?.select_gid(1, None)?;
        assert!(text.contains(&format!("{}: provider", device.name())), "{text}");
        assert!(text.contains(&format!("GID {}: {}", gid.index, gid.gid)), "{text}");
        Ok(())
    });
    suite
        .case("tools/examples/pingpong", |device| {
            let mut example = built("examples/pingpong")?;
            example.env("RDMA_VERBS_DEVICE", device.name());
            let text = run(example)?.succeeded()?;
            assert!(text.starts_with(&format!("1000 round trips on {}", device.name())), "{text}");
            Ok(())
        })
        .needs(Features::ENDPOINT_CONNECT);
}
