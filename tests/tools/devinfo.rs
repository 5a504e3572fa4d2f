//! `verbs devinfo` beside `ibv_devinfo`.

use crate::programs::{run, system, verbs};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::{Result, Suite};

pub fn add(suite: &mut Suite) {
    suite.case("tools/devinfo/equals_ibv_devinfo", equals_ibv_devinfo).only(Provider::Rxe);
    suite.case("tools/devinfo/all_devices", all_devices);
    suite.case("tools/devinfo/missing_port", |device| {
        let ended = run(verbs(&format!("devinfo -d {} -i 200", device.name()))?)?;
        assert_eq!(ended.stdout, "");
        ended.failed_with("port is 200")
    });
}

fn equals_ibv_devinfo(device: &Device) -> Result<()> {
    let name = device.name();
    for arguments in [format!("-d {name}"), format!("--ib-dev={name} -i 1")] {
        let ours = run(verbs(&format!("devinfo {arguments}"))?)?.succeeded()?;
        let theirs = run(system(&format!("ibv_devinfo {arguments}")))?.stdout;
        assert!(theirs.contains(name));
        assert_eq!(ours, theirs, "{arguments}");
    }
    // Our list has the built-in device too, after the kernel's.
    let theirs = run(system("ibv_devinfo -l"))?.stdout;
    let mut names: Vec<_> = theirs.lines().filter(|line| line.starts_with('\t')).collect();
    names.push("\tshm0");
    let expected = format!("{} HCAs found:\n{}\n\n", names.len(), names.join("\n"));
    assert_eq!(run(verbs("devinfo -l")?)?.succeeded()?, expected);
    Ok(())
}

fn all_devices(_: &Device) -> Result<()> {
    let ended = run(verbs("devinfo")?)?;
    assert!(ended.status.success(), "{ended:#?}");
    for device in Device::list()? {
        let printed = ended.stdout.contains(&format!("hca_id:\t{}\n", device.name()));
        let refused = ended.stderr.contains(&format!("{:?} is unsupported", device.name()));
        let driven = device.provider().is_some();
        assert_eq!((printed, refused), (driven, !driven), "{ended:#?}");
    }
    Ok(())
}
