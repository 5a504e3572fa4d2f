//! No description of a peer's queue pair makes `shm0` panic, or touch what is not in the peer's file.

use crate::input::{damaged, taken};
use crate::mocks::shm::{BLOCK, Host, call, listen, receive};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::net::{self, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::mpsc::{self, Sender};
use std::thread;

/// A description, and how many files go with it.
type Answer = (Vec<u8>, usize);

fn serve(listener: &OwnedFd, (description, count): Answer) {
    let line = net::accept(listener).unwrap();
    receive(&line);
    let file = memfd_create("mock", MemfdFlags::empty()).unwrap();
    ftruncate(&file, 1 << 30).unwrap();
    let files = vec![file.as_fd(); count];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(line, &[IoSlice::new(&description)], &mut control, SendFlags::NOSIGNAL).unwrap();
}

thread_local! {
    static TARGET: (Host, Vec<u8>, Sender<Answer>, u32) = {
        let host = Host::open();
        let qp = host.queue_pair();
        let line = call("", qp.number() / BLOCK);
        net::send(&line, &host.request_about(&qp), SendFlags::empty()).unwrap();
        let ((listener, block), (answers, due)) = (listen(""), mpsc::channel());
        thread::spawn(move || due.into_iter().for_each(|answer| serve(&listener, answer)));
        (host, receive(line), answers, block * BLOCK)
    };
}

pub fn check(bytes: &[u8]) -> bool {
    let [files, damage @ ..] = bytes else { return false };
    TARGET.with(|(host, description, answers, number)| {
        answers.send((damaged(description, damage), usize::from(files % 4))).unwrap();
        let is_taken = taken(host.dial(*number)).is_some();
        assert!(is_taken || !damage.is_empty() || files % 4 == 3);
        is_taken
    })
}
