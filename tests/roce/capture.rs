//! Wireshark's reading of every kind of packet.
#![allow(unsafe_code)]

use crate::port::isolate;
use nix::sys::socket::{
    AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, setsockopt, socket,
    sockopt,
};
use rdma_verbs::raw::{
    self, FlushExtent, MemoryRegion, MemoryWindow, QpOptions, SendOperation, SendRequest,
    WindowType,
};
use rdma_verbs::{Access, Device, Placement, QpType, Status};
use rdma_verbs_tests::programs::{run, system};
use rdma_verbs_tests::*;
use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, OwnedFd};

/// One packet, and three.
const SIZES: [usize; 2] = [101, 9001];

pub fn add(suite: &mut Suite) {
    cases!(suite: tshark_decodes_every_packet_type.as_root());
}

fn end(device: &Device, qp_type: QpType) -> Result<Raw> {
    let (pd, setup) = (device.open()?.alloc_pd()?, Setup::patient());
    let (mut end, options) = (Raw::in_reset(&pd, &setup)?, QpOptions::new(qp_type, setup.limits));
    end.qp = raw::QueuePair::create(&pd, &end.cq, &end.cq, &options)?;
    end.qp.init(&setup.options)?;
    Ok(end)
}

fn request(end: &mut Raw, operation: SendOperation, length: usize) -> Result<Result<(), Status>> {
    let memory = Guarded::blank(end.pd(), length)?;
    let pieces = end.lend(if length == 0 { &[] } else { memory.all() });
    // SAFETY: the pieces were lent, and a datagram's destination outlives the wait.
    unsafe { end.qp.post_send(SendRequest::new(0, operation, &pieces)) }?;
    Ok(end.outcome(0).map(drop))
}

fn connected_traffic(device: &Device, qp_type: QpType) -> Result<()> {
    use SendOperation as Op;
    let (mut a, mut b) = (end(device, qp_type)?, end(device, qp_type)?);
    connect(&a.qp, &b.qp)?;
    let far = Guarded::granting(b.pd(), 10_000, Access::REMOTE_ALL | Access::FLUSH_GLOBAL)?;
    let to = far.target().start();
    for (size, imm) in SIZES.into_iter().flat_map(|size| [(size, None), (size, Some(7))]) {
        for operation in [Op::Write { to, imm }, Op::Send { imm }] {
            let takes_receive = operation != Op::Write { to, imm: None };
            takes_receive.then(|| b.recv(1, far.all())).transpose()?;
            assert_eq!(request(&mut a, operation, size)?, Ok(()));
            takes_receive.then(|| b.succeeds(1));
        }
    }
    if qp_type == QpType::UC {
        return Ok(());
    }
    for (operation, length) in [
        (Op::Read { from: to }, SIZES[0]),
        (Op::Read { from: to }, SIZES[1]),
        (Op::FetchAdd { word: to, add: 1 }, 8),
        (Op::CompareSwap { word: to, expected: 1, new: 2 }, 8),
        (Op::Flush { at: to, extent: FlushExtent::Bytes(8), placement: Placement::Global }, 0),
        (Op::AtomicWrite { word: to, value: 3 }, 0),
    ] {
        assert_eq!(request(&mut a, operation, length)?, Ok(()));
    }
    let access = Access::LOCAL_WRITE | Access::WINDOW_BIND;
    // SAFETY: a region lends no references, and this one outlives the registration.
    let region = unsafe { MemoryRegion::register(b.pd(), far.as_ptr(), far.len(), access) }?;
    let mut window = MemoryWindow::alloc(b.pd(), WindowType::Two)?;
    for size in SIZES {
        // SAFETY: as for the registration.
        let opened =
            unsafe { b.qp.send.post_bind(2, &mut window, &region, 0..8, Access::REMOTE_READ) }?;
        b.succeeds(2);
        b.recv(1, far.all())?;
        assert_eq!(request(&mut a, Op::SendInvalidate { key: opened.start().key }, size)?, Ok(()));
        b.succeeds(1);
    }
    // Receiver not ready, and then an access error.
    a.post(3, rdma_verbs_tests::Op::Send, &[])?;
    a.stays_quiet();
    b.recv(1, &[])?;
    a.succeeds(3);
    assert_eq!(
        request(&mut a, Op::Read { from: Default::default() }, 8)?,
        Err(Status::REMOTE_ACCESS)
    );
    Ok(())
}

fn datagram_traffic(device: &Device) -> Result<()> {
    let mut end = end(device, QpType::UD)?;
    let destination = end.qp.destination(&end.qp.endpoint()?)?;
    for imm in [None, Some(7)] {
        let operation = SendOperation::SendTo { to: destination.target(), imm };
        assert_eq!(request(&mut end, operation, SIZES[0])?, Ok(()));
    }
    Ok(())
}

fn tshark_decodes_every_packet_type(_: &Device) -> Result<()> {
    isolate()?;
    // Bursts are then cut before the capture, as they are for a cable.
    ip("link set lo gso_max_segs 1")?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("capture").display().to_string();
    let capture = Capture::start()?;
    for name in ["roce_127.0.0.1", "roce_::1"] {
        let device = Device::find(name)?;
        connected_traffic(&device, QpType::RC)?;
        connected_traffic(&device, QpType::UC)?;
        datagram_traffic(&device)?;
    }
    std::fs::write(&file, capture.finish())?;

    let fields = "-e ip.version -e infiniband.bth.opcode -e infiniband.aeth.syndrome.opcode \
                  -e _ws.malformed -e _ws.expert.message";
    // Its guess that a send holds RPC over RDMA trips over an empty one.
    let ended = run(system(&format!(
        "tshark --disable-protocol rpcordma -n -r {file} -T fields {fields}"
    )))?;
    assert!(ended.status.success(), "{ended:?}");
    let (mut opcodes, mut syndromes) = (BTreeSet::new(), BTreeSet::new());
    for line in ended.stdout.lines() {
        let [version, opcode, syndrome, "", ""] = line.split('\t').collect::<Vec<_>>()[..] else {
            panic!("tshark complains: {line}");
        };
        opcodes.insert((version.parse::<u8>()?, opcode.parse::<u8>()?));
        syndromes.insert(syndrome);
    }
    let all = (0..=0x14).chain([0x16, 0x17, 0x1c, 0x1d]).chain(0x20..=0x2b).chain([0x64, 0x65]);
    assert_eq!(opcodes, all.flat_map(|opcode| [(4, opcode), (6, opcode)]).collect());
    assert_eq!(syndromes, ["", "0", "1", "3"].into());
    Ok(())
}

/// The frames that arrive in this network namespace.
struct Capture(OwnedFd);

impl Capture {
    fn start() -> Result<Self> {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let socket = socket(AddressFamily::Packet, SockType::Raw, flags, SockProtocol::EthAll)?;
        setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
        Ok(Self(socket))
    }

    /// A pcap file.
    fn finish(self) -> Vec<u8> {
        const ETHERNET: u32 = 1;
        let mut file =
            [0xa1b2_c3d4, 0x0002_0004, 0, 0, 1 << 16, ETHERNET].map(u32::to_be_bytes).concat();
        let mut frame = vec![0; 1 << 16];
        while let Ok((length, from)) = recvfrom::<LinkAddr>(self.0.as_raw_fd(), &mut frame) {
            // The loopback interface shows each frame as it leaves too.
            if from.is_some_and(|from| from.pkttype() != libc::PACKET_OUTGOING) {
                file.extend([0, 0, length as u32, length as u32].map(u32::to_be_bytes).concat());
                file.extend(&frame[..length]);
            }
        }
        file
    }
}
