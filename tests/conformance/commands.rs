//! The two ways of sending a command to the kernel, and the fallbacks for a sandbox.

use rdma_verbs::{
    CommandPath, Context, Device, ErrorKind, OpenOptions, PostError, Provider, Status,
};
use rdma_verbs_tests::*;
use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompRule};

pub fn add(suite: &mut Suite) {
    cases!(suite:
        forced_ioctl_never_falls_back.except(Provider::Shm).own_commands(),
        forced_write_makes_no_ioctl.only(Provider::Rxe).own_commands(),
        both_ways_give_the_same_answers.except(Provider::Shm).own_commands(),
        refused_ioctl_falls_back_to_write.except(Provider::Shm).own_commands(),
        refused_netlink_falls_back_to_sysfs.only(Provider::Rxe).own_commands(),
        failed_doorbell_flushes_its_request.except(Provider::Shm),
        ioctl_survives_a_change_of_user.only(Provider::Rxe).in_guest().own_commands(),
        write_explains_a_change_of_user.only(Provider::Rxe).in_guest().own_commands(),
    );
}

/// From now on, `call` fails with `errno` when its argument at `index` is `value`.
fn refuse_where(call: i64, index: u8, value: u64, errno: i32) -> Result<()> {
    let matches = SeccompCondition::new(index, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)?;
    filter(call, vec![SeccompRule::new(vec![matches])?], SeccompAction::Errno(errno as u32))
}

/// From now on, this thread's doorbells fail with `EIO`.
pub fn refuse_doorbells() -> Result<()> {
    const DOORBELL_BYTES: u64 = 32;
    refuse_where(libc::SYS_write, 2, DOORBELL_BYTES, libc::EIO)
}

fn refuse_ioctl(errno: i32) -> Result<()> {
    filter(libc::SYS_ioctl, Vec::new(), SeccompAction::Errno(errno as u32))
}

fn open_by(device: &Device, path: CommandPath) -> rdma_verbs::Result<Context> {
    let mut options = OpenOptions::default();
    options.command_path = Some(path);
    device.open_with(&options)
}

fn transfer_at_both_levels(context: &Context) -> Result<()> {
    let mut safe = Safe::new(context.alloc_pd()?, &Setup::default())?;
    let mut raw = Raw::new(context.alloc_pd()?, &Setup::default())?;
    connect(&safe.qp, &raw.qp)?;
    exchange(&mut safe, &mut raw)?;
    exchange(&mut raw, &mut safe)
}

fn forced_ioctl_never_falls_back(device: &Device) -> Result<()> {
    transfer_at_both_levels(&open_by(device, CommandPath::Ioctl)?)?;
    refuse_ioctl(libc::ENOTTY)?;
    assert_eq!(open_by(device, CommandPath::Ioctl).unwrap_err().errno(), libc::ENOTTY);
    Ok(())
}

fn forced_write_makes_no_ioctl(device: &Device) -> Result<()> {
    filter(libc::SYS_ioctl, Vec::new(), SeccompAction::KillProcess)?;
    let context = open_by(device, CommandPath::Write)?;
    transfer_at_both_levels(&context)?;
    assert_eq!(Resources::now()?.pinned_kib, 0, "the registrations have ended");
    Ok(())
}

fn both_ways_give_the_same_answers(device: &Device) -> Result<()> {
    let (ioctl, write) =
        (open_by(device, CommandPath::Ioctl)?, open_by(device, CommandPath::Write)?);
    assert_eq!(ioctl.attributes(), write.attributes());
    assert_eq!(ioctl.capabilities(), write.capabilities());
    assert_eq!(ioctl.query_port(1)?, write.query_port(1)?);
    assert_eq!(ioctl.query_gids(1)?, write.query_gids(1)?);
    Ok(())
}

fn refused_ioctl_falls_back_to_write(device: &Device) -> Result<()> {
    // The newest filter's errno wins.
    for errno in [libc::ENOTTY, libc::EPERM, libc::ENOSYS] {
        refuse_ioctl(errno)?;
        assert_eq!(open_by(device, CommandPath::Ioctl).unwrap_err().errno(), errno);
        transfer_at_both_levels(&device.open()?)?;
    }
    Ok(())
}

fn refused_netlink_falls_back_to_sysfs(device: &Device) -> Result<()> {
    // sysfs does not give the kernel's index.
    let describe =
        |found: &Device| (found.guid(), found.transport(), found.node_type(), found.provider());
    refuse_where(libc::SYS_socket, 0, libc::AF_NETLINK as u64, libc::EAFNOSUPPORT)?;
    // The C library lists addresses by netlink, so this shows that the filter bites.
    assert!(nix::ifaddrs::getifaddrs().is_err());

    assert_eq!(describe(&Device::find(device.name())?), describe(device));
    transfer_at_both_levels(&Context::open(device.name())?)?;
    refuse_ioctl(libc::EPERM)?;
    transfer_at_both_levels(&Context::open(device.name())?)
}

fn ioctl_survives_a_change_of_user(device: &Device) -> Result<()> {
    let context = device.open()?;
    let (mut a, mut b) = Safe::pair_on(&context, &Setup::default())?;
    drop_privileges()?;
    exchange(&mut a, &mut b)?;
    transfer_at_both_levels(&context)
}

fn write_explains_a_change_of_user(device: &Device) -> Result<()> {
    let context = open_by(device, CommandPath::Write)?;
    let (mut a, _b) = Safe::pair_on(&context, &Setup::default())?;
    let message = buffer_of(a.pd(), b"never rung for")?;
    drop_privileges()?;
    assert_error(context.alloc_pd(), ErrorKind::PermissionDenied, &["open it again"]);

    // The doorbell fails and so does every command, so the device may still hold the buffer.
    a.qp.post_send(message, 1)?;
    assert!(a.post(2, Op::Send, &[]).is_err());
    drop(a.qp);
    take_completions(&mut a.cq, 0);
    Ok(())
}

fn failed_doorbell_flushes_its_request(device: &Device) -> Result<()> {
    let (mut safe, mut raw) = (Safe::pair(device)?, Raw::pair(device)?);
    refuse_doorbells()?;

    assert_eq!(raw.0.post(1, Op::Send, &[]), Err(PostError::Doorbell { errno: libc::EIO }));
    assert_eq!(raw.0.fails(1), Status::FLUSHED);

    let message = buffer_of(safe.0.pd(), b"never rung for")?;
    safe.0.qp.post_send(message, 2)?;
    let completion = next_completion(&mut safe.0.cq);
    assert_eq!(completion.bytes(), b"never rung for");
    assert_mentions(completion.result().unwrap_err(), &["doorbell failed", "os error 5"]);
    Ok(())
}
