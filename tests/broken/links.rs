//! Making and deleting software devices.

use nix::sched::{CloneFlags, unshare};
use rdma_verbs::{Device, ErrorKind, Provider, link};
use rdma_verbs_tests::programs::{Running, eventually, run, verbs};
use rdma_verbs_tests::*;
use std::process;
use std::time::Duration;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        the_tool_adds_and_deletes_both_kinds.only(Provider::Rxe).in_guest(),
        refusals_say_what_to_do.only(Provider::Rxe).in_guest(),
        an_open_device_names_its_holder.only(Provider::Rxe).in_guest(),
        rxe_is_refused_in_another_namespace.only(Provider::Rxe).in_guest(),
        bad_names_never_reach_the_kernel.only(Provider::Shm),
    );
}

fn the_tool_adds_and_deletes_both_kinds(_: &Device) -> Result<()> {
    let [interface, rxe, siw] = ["i", "r", "s"].map(own_name);
    ip(&format!("link add {interface} up type dummy"))?;
    run(verbs(&format!("link add {rxe} {interface}"))?)?.succeeded()?;
    run(verbs(&format!("link add {siw} type siw netdev {interface}"))?)?.succeeded()?;
    for (name, provider) in [(rxe, Provider::Rxe), (siw, Provider::Siw)] {
        assert_eq!(Device::find(&name)?.provider(), Some(provider));
        run(verbs(&format!("link delete {name}"))?)?.succeeded()?;
        assert_error(Device::find(&name), ErrorKind::NoDevice, &[&name]);
    }
    ip(&format!("link delete {interface}"))
}

fn refusals_say_what_to_do(device: &Device) -> Result<()> {
    let add = |name: &str, interface| link::add(name, Provider::Rxe, interface);
    let name = own_name("d");
    assert_error(add(&name, "$(x)"), ErrorKind::NoDevice, &["no interface '$(x)'", "veth0"]);
    assert_error(add(&name, "veth0"), ErrorKind::InvalidArgument, &["already has", "rxe0"]);
    assert_error(add("siw0", "lo"), ErrorKind::InvalidArgument, &["name siw0 is taken"]);
    drop_privileges()?;
    assert_error(add(&name, "lo"), ErrorKind::PermissionDenied, &["needs root"]);
    let deleted = link::force_delete(device)?.wait(PATIENCE);
    assert_error(deleted, ErrorKind::PermissionDenied, &["needs root"]);
    Ok(())
}

fn an_open_device_names_its_holder(_: &Device) -> Result<()> {
    let cable = Cable::new(Provider::Rxe)?;
    let (name, holder) = (cable.device.name(), format!("process {} (", process::id()));
    let context = cable.device.open()?;
    run(verbs(&format!("link delete {name}"))?)?.failed_with(&holder)?;
    drop(cable.device.open()?);

    let deletion = link::force_delete(&cable.device)?;
    eventually("the device to be hidden", || Ok(Device::find(name).err()))?;
    assert_error(deletion.wait(Duration::ZERO), ErrorKind::TimedOut, &[name, &holder]);
    drop(context);
    deletion.wait(PATIENCE)?;

    let device = link::add(name, Provider::Rxe, &cable.near)?;
    let context = device.open()?;
    let mut forced = Running::start(verbs(&format!("link delete --force {name}"))?)?;
    eventually("the device to be hidden", || Ok(Device::find(name).err()))?;
    drop(context);
    assert!(forced.wait()?.status.success());
    Ok(())
}

fn rxe_is_refused_in_another_namespace(_: &Device) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    let name = own_name("d");
    let added = link::add(&name, Provider::Rxe, "lo");
    assert_error(added, ErrorKind::Unsupported, &["only in the first network namespace"]);
    assert_error(Device::find(&name), ErrorKind::NoDevice, &[&name]);
    let (mut a, mut b) = Safe::pair(&Device::find("shm0")?)?;
    exchange(&mut a, &mut b)
}

fn bad_names_never_reach_the_kernel(device: &Device) -> Result<()> {
    for name in ["", "..", "a/b", "rxe%d", "a b", "a\0", "a\x1b", "shm0", &"x".repeat(64)] {
        let added = link::add(name, Provider::Rxe, "lo");
        assert_error(added, ErrorKind::InvalidArgument, &[&format!("the name {name:?}")]);
    }
    assert_error(link::add("a", Provider::Shm, "lo"), ErrorKind::InvalidArgument, &["not shm"]);
    assert_error(link::delete(device), ErrorKind::InvalidArgument, &["shm0 is no rxe or siw"]);
    Ok(())
}
