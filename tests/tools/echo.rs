//! Each service, and immediate data, against a libibverbs peer.

use rdma_verbs::service::{Rc, Service, Uc};
use rdma_verbs::{
    Completion, CompletionQueue, Device, Endpoint, GidEntry, Opcode, ProtectionDomain, Provider,
    QueuePair, QueuePairBuilder, Request, kind,
};
use rdma_verbs_tests::programs::{Running, eventually, system};
use rdma_verbs_tests::{Result, Setup, Suite, assert_bytes, buffer_of, pattern, take_completions};
use std::path::{Path, PathBuf};
use std::process::Command;

/// What `echo.c` sends, and what it gets here.
const IMM: u32 = 0x89ab_cdef;
const QKEY: u32 = 0x1234_abcd;

pub fn add(suite: &mut Suite) {
    // One case, as compiling takes longer than all the rest.
    suite.case("tools/echo/rc_uc_and_ud", every_service).only(Provider::Rxe);
}

fn every_service(device: &Device) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let program = folder.path().join("echo");
    let mut compile = system("cc -o");
    compile.arg(&program).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tools/echo.c"));
    compile.arg("-libverbs");
    // Under emulation this may take longer than other programs are given.
    assert!(compile.status()?.success(), "echo.c does not compile");

    let context = device.open()?;
    let (pd, cq) = (context.alloc_pd()?, context.create_cq(128)?);
    let mut bench = Bench { program, gid: context.select_gid(1, None)?, pd, cq };
    bench.connected::<Rc>(bench.pd.rc_queue_pair(&bench.cq))?;
    bench.connected::<Uc>(bench.pd.uc_queue_pair(&bench.cq))?;
    for gid in context.query_gids(1)? {
        bench.gid = gid;
        bench.datagrams()?;
    }
    Ok(())
}

struct Bench {
    program: PathBuf,
    gid: GidEntry,
    pd: ProtectionDomain,
    cq: CompletionQueue,
}

impl Bench {
    /// Makes a queue pair that expects `length` bytes, and starts a peer for it.
    fn start<T: Service>(
        &self,
        builder: QueuePairBuilder<T>,
        length: usize,
    ) -> Result<(QueuePair<T>, Running, Endpoint)> {
        let setup = Setup::default().options(|options| {
            (options.gid, options.qkey) = (Some(self.gid.gid), QKEY);
        });
        let mut qp = builder.options(setup.options).build()?;
        qp.post_recv(self.pd.buffer(length)?, 0)?;

        let mut command = Command::new(&self.program);
        command.args([self.pd.context().device().name(), &format!("{:?}", T::TYPE)]);
        command.args([self.gid.index, qp.number(), qp.endpoint()?.psn].map(|n| n.to_string()));
        let peer = Running::start(command)?;
        let number = eventually("the peer", || peer.first_line())?.parse()?;
        let mut endpoint = Endpoint::new(number, 0, [(self.gid.gid, self.gid.gid_type)]);
        endpoint.qkey = QKEY;
        Ok((qp, peer, endpoint))
    }

    /// Checks what both sides got, and gives the answer.
    fn finish(&mut self, mut peer: Running, sent: &[u8]) -> Result<Completion> {
        let report = peer.wait()?.succeeded()?;
        assert_eq!(report.lines().nth(1), Some(&*format!("{IMM:#x} {}", sent.len())));
        let mut completions = take_completions(&mut self.cq, 2);
        completions.sort_by_key(Completion::opcode);
        completions[0].result()?;
        let answer = completions.remove(1);
        assert_eq!((answer.opcode(), answer.imm()), (Opcode::RECV, Some(IMM)));
        assert_bytes(answer.bytes(), &sent.iter().rev().copied().collect::<Vec<_>>());
        Ok(answer)
    }

    fn connected<T: Service>(&mut self, builder: QueuePairBuilder<T>) -> Result<()>
    where
        kind::Send: kind::CarriedBy<T>,
    {
        let bytes = pattern(1, 10_001);
        let (mut qp, peer, endpoint) = self.start(builder, bytes.len())?;
        qp.connect(&endpoint)?;
        qp.post(Request::send(buffer_of(&self.pd, &bytes)?).with_imm(IMM), 1)?;
        self.finish(peer, &bytes).map(drop)
    }

    fn datagrams(&mut self) -> Result<()> {
        let bytes = pattern(2, 1001);
        let (mut qp, peer, endpoint) = self.start(self.pd.ud_queue_pair(&self.cq), bytes.len())?;
        let way = qp.destination(&endpoint)?;
        qp.post(Request::send(buffer_of(&self.pd, &bytes)?).to(&way).with_imm(IMM), 1)?;
        let sender = self.finish(peer, &bytes)?.sender().expect("a datagram has a sender");
        assert_eq!((sender.qp_number, sender.gid), (endpoint.qp_number, Some(self.gid.gid)));
        Ok(())
    }
}
