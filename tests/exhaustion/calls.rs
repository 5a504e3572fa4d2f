//! Fails one system call, of any thread, as the kernel does when it is short of something.
//!
//! A seccomp filter hands the calls to a thread of this process, which lets the others through.
#![allow(unsafe_code)]

use crate::sweep::{Refusal, Shortage};
use libc::{c_int, c_long, seccomp_data, sock_filter};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockaddrLike, SockaddrStorage, getsockname};
use rdma_verbs_tests::*;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::sync::mpsc;
use std::{mem, thread};

/// The calls that need nothing which could run out. Every other call is failed in its turn.
const NEVER_SHORT: &[c_long] = &[
    // They release, or wait.
    libc::SYS_close,
    libc::SYS_munmap,
    libc::SYS_shutdown,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_sched_yield,
    libc::SYS_clock_nanosleep,
    libc::SYS_ppoll,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    // They read or set a few words.
    libc::SYS_clock_gettime,
    libc::SYS_timerfd_settime,
    libc::SYS_getsockopt,
    libc::SYS_getsockname,
    libc::SYS_getpid,
    libc::SYS_gettid,
    libc::SYS_geteuid,
    libc::SYS_getrandom,
    libc::SYS_prlimit64,
    libc::SYS_prctl,
    libc::SYS_sched_getaffinity,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigaction,
    libc::SYS_set_robust_list,
    libc::SYS_rseq,
    libc::SYS_sigaltstack,
    // Only the heap and the start of a thread make these, and Rust aborts if either fails.
    libc::SYS_brk,
    libc::SYS_mprotect,
];

const MAKE_DESCRIPTORS: &[c_long] = &[
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
    libc::SYS_openat,
    libc::SYS_socket,
    libc::SYS_accept4,
    libc::SYS_eventfd2,
    libc::SYS_epoll_create1,
    libc::SYS_timerfd_create,
    libc::SYS_memfd_create,
    libc::SYS_pidfd_open,
];

/// The calls to let through first. It is negative once one has failed, and between shortages.
static LEFT: AtomicI64 = AtomicI64::new(-1);
static REFUSED: AtomicI64 = AtomicI64::new(-1);

pub struct Calls;

impl Shortage for Calls {
    const NAME: &str = "calls";

    fn prepare() -> Result<Self> {
        // Started first, so that its own calls are not filtered.
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || receiver.recv().map(supervise));
        sender.send(install_filter()?)?;
        Ok(Self)
    }

    fn begin(&self, n: u32) -> Result<()> {
        REFUSED.store(-1, SeqCst);
        LEFT.store(n.into(), SeqCst);
        Ok(())
    }

    fn end(&self) {
        LEFT.store(-1, SeqCst);
    }

    fn refusal(&self, _: bool) -> Option<Refusal> {
        let call = Some(REFUSED.load(SeqCst)).filter(|call| *call >= 0)?;
        let phrases: &[_] = match errno_of(call) {
            libc::EMFILE => &["Too many open files", "ulimit -n"],
            libc::EAGAIN => &["thread", "ulimit -u"],
            _ => &["memory"],
        };
        Some(Refusal { what: format!("system call {call}"), phrases })
    }
}

fn errno_of(call: c_long) -> c_int {
    match call {
        libc::SYS_clone | libc::SYS_clone3 => libc::EAGAIN,
        _ if MAKE_DESCRIPTORS.contains(&call) => libc::EMFILE,
        _ => libc::ENOMEM,
    }
}

/// Whether the call needs anything with these arguments.
fn can_run_short(&seccomp_data { nr, args, .. }: &seccomp_data) -> bool {
    let [first, second, third, fourth, ..] = args.map(|argument| argument as c_int);
    match nr.into() {
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll | libc::SYS_epoll_wait => false,
        libc::SYS_epoll_ctl => second == libc::EPOLL_CTL_ADD,
        // A debug build checks each descriptor that it closes.
        libc::SYS_fcntl => second != libc::F_GETFD,
        // The standard library aborts if a new thread gets no stack for signals.
        libc::SYS_mmap => fourth & libc::MAP_STACK == 0 || third == libc::PROT_NONE,
        libc::SYS_read | libc::SYS_write => first > libc::STDERR_FILENO && !is_counter(first),
        // Only netlink builds its answer in the call that takes it.
        libc::SYS_recvfrom | libc::SYS_recvmsg | libc::SYS_recvmmsg => {
            let address = getsockname::<SockaddrStorage>(first);
            address.is_ok_and(|address| address.family() == Some(AddressFamily::Netlink))
        }
        _ => true,
    }
}

/// Whether it is an eventfd, a timer or a queue of events, none of which has a file type.
fn is_counter(fd: c_int) -> bool {
    // SAFETY: zeros are a valid status, and the call writes one.
    let status = unsafe {
        let mut status = mem::zeroed();
        libc::fstat(fd, &raw mut status);
        status
    };
    status.st_mode & libc::S_IFMT == 0
}

/// Filters this thread and those that it starts, and gives the descriptor that their calls come to.
fn install_filter() -> Result<c_int> {
    let step = |code: u32, k: u32, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let verdict = |verdict| step(libc::BPF_RET, verdict, 0);
    let allow = |call: &c_long| {
        [step(libc::BPF_JMP | libc::BPF_JEQ, *call as u32, 1), verdict(libc::SECCOMP_RET_ALLOW)]
    };
    let number = mem::offset_of!(seccomp_data, nr) as u32;
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, number, 0)];
    steps.extend(NEVER_SHORT.iter().flat_map(allow).chain([verdict(libc::SECCOMP_RET_USER_NOTIF)]));
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs()?;
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    // SAFETY: the kernel copies the program.
    let listener = unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) };
    Ok(Errno::result(listener)? as c_int)
}

/// It must not allocate, as a caller may hold the heap's lock.
fn supervise(listener: c_int) {
    loop {
        // SAFETY: zeros are a valid notice, and the request writes one.
        let notice = unsafe {
            let mut notice: libc::seccomp_notif = mem::zeroed();
            if libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) != 0 {
                continue;
            }
            notice
        };
        let (id, call) = (notice.id, notice.data.nr.into());
        let go_on = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        let mut answer = libc::seccomp_notif_resp { id, val: 0, error: 0, flags: go_on };
        if LEFT.load(SeqCst) >= 0 && can_run_short(&notice.data) && LEFT.fetch_sub(1, SeqCst) == 0 {
            REFUSED.store(call, SeqCst);
            (answer.error, answer.flags) = (-errno_of(call), 0);
        }
        // SAFETY: the request reads one answer.
        unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
    }
}
