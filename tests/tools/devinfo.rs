//! `verbs devices`, `devinfo` and `gids`, beside `ibv_devinfo`.

use nix::sched::{CloneFlags, unshare};
use rdma_verbs::{Device, Provider};
use rdma_verbs_tests::programs::{run, system, verbs};
use rdma_verbs_tests::{Result, Suite};
use serde_json::{Value, json};

pub fn add(suite: &mut Suite) {
    for (provider, interface) in [(Provider::Rxe, "veth0"), (Provider::Siw, "veth2")] {
        suite.case("tools/devinfo/equals_ibv_devinfo", equals_ibv_devinfo).only(provider);
        let body = move |device: &Device| knows_the_interface(device, interface);
        suite.case("tools/devinfo/knows_the_interface", body).only(provider).in_guest();
    }
    suite.case("tools/devinfo/all_devices", all_devices).only(Provider::Shm);
    suite.case("tools/devinfo/closed_device", closed_device).only(Provider::Rxe).in_guest();
    suite.case("tools/devinfo/missing_port", |device| {
        let ended = run(verbs(&format!("devinfo -d {} -i 200", device.name()))?)?;
        assert_eq!(ended.stdout, "");
        ended.failed_with("port is 200")
    });
}

fn equals_ibv_devinfo(device: &Device) -> Result<()> {
    let name = device.name();
    for arguments in [format!("-v -d {name}"), format!("--ib-dev={name} -i 1")] {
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

fn knows_the_interface(device: &Device, interface: &str) -> Result<()> {
    let provider = json!(device.provider().map(|provider| provider.to_string()));
    for command in ["devinfo", "gids"] {
        let text = run(verbs(&format!("{command} --json -d {}", device.name()))?)?.succeeded()?;
        let rows: Vec<Value> = serde_json::from_str(&text)?;
        let fits = |row: &Value| row["interface"] == interface && row["provider"] == provider;
        assert!(!rows.is_empty() && rows.iter().all(fits), "{text}");
    }
    let listed = run(system("rdma dev show"))?.succeeded()?;
    let index = device.kernel_index().expect("the guest has netlink");
    assert!(listed.contains(&format!("{index}: {}: ", device.name())), "{listed}");
    Ok(())
}

/// With the kernel's device nodes out of reach, `shm0` is still described.
fn closed_device(device: &Device) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    for line in ["mount --make-rprivate /", "mount -t tmpfs none /dev/infiniband"] {
        run(system(line))?.succeeded()?;
    }
    for command in ["devinfo", "gids", "devinfo --json"] {
        let ended = run(verbs(command)?)?;
        assert!(ended.status.code() == Some(1) && ended.stdout.contains("shm0"), "{ended:#?}");
        assert!(ended.stderr.contains(&format!("{:?}: ", device.name())), "{ended:#?}");
        assert_eq!(ended.stdout.contains("/dev/infiniband"), command.ends_with("json"));
    }
    assert!(run(verbs("devices")?)?.succeeded()?.contains(device.name()));
    Ok(())
}
