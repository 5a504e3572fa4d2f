//! Faults of device nodes, modules and limits.

use crate::doctor::{Doctor, Report, shell};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use rdma_verbs::{Access, Context, Device, ErrorKind, Provider, cm, diagnosis, link};
use rdma_verbs_tests::programs::run;
use rdma_verbs_tests::*;
use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

const NODES: &str = "/dev/infiniband";
const NONE: Option<&str> = None;

pub fn add(suite: &mut Suite) {
    cases!(suite:
        a_sound_device_has_no_finding,
        the_variable_names_no_device.only(Provider::Shm),
        node_is_missing.only(Provider::Rxe).in_guest(),
        node_is_another_device.only(Provider::Rxe).in_guest(),
        node_or_folder_is_roots_alone.only(Provider::Rxe).in_guest(),
        node_is_on_a_nodev_mount.only(Provider::Rxe).in_guest(),
        rdma_cm_is_missing.only(Provider::Siw).in_guest(),
        ib_uverbs_is_not_loaded.only(Provider::Rxe).in_guest(),
        no_device_and_no_module.only(Provider::Rxe).in_guest(),
        locked_memory_is_low.only(Provider::Rxe).in_guest(),
        locked_memory_is_low.only(Provider::Siw).in_guest(),
        only_dev_and_sys_are_there.in_guest(),
    );
}

/// Covers `folder` with an empty one, for this process and its children.
fn hide(folder: &str, flags: MsFlags) -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    Ok(mount(Some("none"), folder, Some("tmpfs"), flags, Some("mode=0755"))?)
}

/// Replaces the device nodes with copies that the case may change, and gives that of `device`.
fn own_nodes(device: &Device, flags: MsFlags) -> Result<PathBuf> {
    let class = Path::new("/sys/class/infiniband_verbs");
    let serves = |name: &PathBuf| {
        fs::read_to_string(class.join(name).join("ibdev"))
            .is_ok_and(|of| of.trim() == device.name())
    };
    let mut names = fs::read_dir(class)?.flatten().map(|entry| entry.file_name().into());
    let node = Path::new(NODES).join(names.find(serves).expect("it has a node"));
    let nodes = [node.clone(), Path::new(NODES).join("rdma_cm")];
    let numbers = [fs::metadata(&nodes[0])?.rdev(), fs::metadata(&nodes[1])?.rdev()];
    hide(NODES, flags)?;
    for (path, number) in nodes.iter().zip(numbers) {
        mknod(path, SFlag::S_IFCHR, Mode::empty(), number)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    Ok(node)
}

/// Answers as a kernel without its RDMA core does, and shows no module and no device class.
fn hide_the_rdma_stack() -> Result<()> {
    hide("/sys/class", MsFlags::empty())?;
    hide("/sys/module", MsFlags::empty())?;
    let is = |argument, value: i32| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value as u64)
    };
    let rule = SeccompRule::new(vec![is(0, libc::AF_NETLINK)?, is(2, libc::NETLINK_RDMA)?])?;
    filter(libc::SYS_socket, vec![rule], SeccompAction::Errno(libc::EPROTONOSUPPORT as u32))
}

fn a_sound_device_has_no_finding(device: &Device) -> Result<()> {
    let text = run(Doctor::new()?.command(&format!("-d {}", device.name())))?.succeeded()?;
    assert_mentions(&text, &["connects to itself", &format!("{} is usable", device.name())]);
    assert!(!text.contains("FAULT"), "{text}");
    Ok(())
}

fn the_variable_names_no_device(_: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    let mut command = doctor.command("--json");
    command.env("RDMA_VERBS_DEVICE", "absent0");
    let fault = Report::of(run(command)?)?.fault("device");
    assert_mentions(&fault.detail, &["RDMA_VERBS_DEVICE"]);
    fault.agrees_with(Context::open("absent0"), &["no device is named \"absent0\"", "shm0"]);
    Ok(())
}

fn node_is_missing(device: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    hide("/dev", MsFlags::empty())?;
    // With no -d, the verdict is on the default device, however well shm0 works.
    let report = doctor.ask("")?;
    assert_mentions(report.verdict(), &["rxe0 is not usable", "RDMA_VERBS_DEVICE=shm0"]);
    report.fault("open").agrees_with(Context::open_default(), &[NODES, "is missing"]).mend()?;
    Ok(device.open().map(drop)?)
}

fn node_is_another_device(device: &Device) -> Result<()> {
    let node = own_nodes(device, MsFlags::empty())?;
    fs::remove_file(&node)?;
    mknod(&node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(1, 3))?;
    let fault = Doctor::new()?.examine(device)?.fault("open");
    fault.agrees_with(device.open(), &["is character device 1:3"]).mend()?;
    Ok(device.open().map(drop)?)
}

fn node_or_folder_is_roots_alone(device: &Device) -> Result<()> {
    let (doctor, node) = (Doctor::new()?, own_nodes(device, MsFlags::empty())?);
    let as_a_user = |body: &dyn Fn() -> Result<()>| {
        in_forked_child((), |()| drop_privileges().and_then(|()| body()))
    };
    for (path, mode, phrase) in
        [(&*node, 0o600, "owner 0, group 0, mode 0600"), (NODES.as_ref(), 0o700, "may not enter")]
    {
        fs::set_permissions(path, Permissions::from_mode(mode))?;
        // Only root can run the remedy.
        let remedy = tempfile::NamedTempFile::new()?;
        as_a_user(&|| {
            let fault = doctor.examine(device)?.fault("open");
            let fault = fault.agrees_with(device.open(), &["user 65534", phrase]);
            let command = fault.remedy.expect("there is a remedy");
            Ok(remedy.as_file().write_all(command.as_bytes())?)
        })?;
        shell(&fs::read_to_string(&remedy)?)?;
        as_a_user(&|| Ok(device.open().map(drop)?))?;
    }
    Ok(())
}

fn node_is_on_a_nodev_mount(device: &Device) -> Result<()> {
    own_nodes(device, MsFlags::MS_NODEV)?;
    let fault = Doctor::new()?.examine(device)?.fault("open");
    fault.agrees_with(device.open(), &["mounted with `nodev`"]).mend()?;
    Ok(device.open().map(drop)?)
}

fn rdma_cm_is_missing(device: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    let address = diagnosis::ip_address(&device.open()?, 1)?;
    let listen = || cm::Listener::bind((address, 0));
    own_nodes(device, MsFlags::empty())?;
    fs::remove_file(Path::new(NODES).join("rdma_cm"))?;
    let fault = doctor.examine(device)?.fault("transfer");
    let fault = fault.agrees_with(listen(), &["rdma_cm\" is missing"]);

    hide("/sys/class/misc", MsFlags::empty())?;
    let unloaded = doctor.examine(device)?.fault("transfer");
    let unloaded = unloaded.agrees_with(listen(), &["kernel module rdma_ucm"]);
    assert_eq!(unloaded.remedy.unwrap(), "modprobe rdma_ucm");
    fault.mend()?;
    Ok(listen().map(drop)?)
}

fn ib_uverbs_is_not_loaded(device: &Device) -> Result<()> {
    let entry = Path::new("/sys/class/infiniband").join(device.name());
    let folder = entry.canonicalize()?;
    hide_the_rdma_stack()?;
    fs::create_dir("/sys/class/infiniband")?;
    symlink(folder, entry)?;
    let fault = Doctor::new()?.ask("")?.fault("open");
    let fault = fault.agrees_with(Context::open_default(), &["kernel module ib_uverbs"]);
    assert_eq!(fault.remedy.unwrap(), "modprobe ib_uverbs");
    Ok(())
}

fn no_device_and_no_module(_: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    hide_the_rdma_stack()?;
    let phrases = ["no RDMA device", "kernel module rdma_rxe"];
    let report = doctor.ask("")?;
    assert_mentions(report.verdict(), &["shm0 is usable", "this machine's processes only"]);
    let warning =
        report.warning("devices").agrees_with(diagnosis::check_kernel_devices(), &phrases);
    assert_mentions(warning.remedy.unwrap(), &["modprobe rdma_rxe && rdma link add", "veth0"]);
    doctor.ask("-d rxe0")?.fault("device").agrees_with(Context::open("rxe0"), &phrases);
    assert_error(link::add("x", Provider::Siw, "lo"), ErrorKind::Unsupported, &["modprobe siw"]);

    fs::create_dir("/sys/module/mlx5_core")?;
    assert_error(Context::open("mlx5_0"), ErrorKind::NoDevice, &["modprobe mlx5_ib"]);
    Ok(())
}

fn locked_memory_is_low(device: &Device) -> Result<()> {
    let doctor = Doctor::new()?;
    setrlimit(Resource::RLIMIT_MEMLOCK, 64 << 10, 64 << 10)?;
    let register = |bytes| device.open()?.alloc_pd()?.region(bytes, Access::empty());
    let phrases = ["locked-memory limit", "hard limit 65536", "limits.conf"];
    // Only some drivers let root past the limit.
    if let Err(error) = register(1 << 20) {
        assert_mentions(error, &phrases);
    }
    drop_privileges()?;
    doctor.examine(device)?.warning("locked memory").agrees_with(register(1 << 20), &phrases);

    setrlimit(Resource::RLIMIT_MEMLOCK, 0, 64 << 10)?;
    let fault = doctor.examine(device)?.fault("transfer");
    let fault = fault.agrees_with(register(1), &["locked-memory limit", "soft limit 0"]);
    assert_eq!(fault.remedy.unwrap(), "ulimit -l 64");
    Ok(())
}

/// No configuration, no library to load, and no `/proc`.
fn only_dev_and_sys_are_there(device: &Device) -> Result<()> {
    hide("/run", MsFlags::empty())?;
    for folder in ["/dev", "/sys"] {
        let copy = format!("/run{folder}");
        fs::create_dir(&copy)?;
        mount(Some(folder), &*copy, NONE, MsFlags::MS_BIND, NONE)?;
    }
    std::os::unix::fs::chroot("/run")?;
    let (mut a, mut b) = Safe::pair(&Device::find(device.name())?)?;
    exchange(&mut a, &mut b)
}
