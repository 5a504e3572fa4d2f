//! Sends a file straight from the page cache, as batched page writes with one notification.
//!
//! ```sh
//! transfer receive 0.0.0.0:7471 copy.bin
//! transfer send HOST:7471 original.bin
//! ```

use anyhow::{Context, Result, bail, ensure};
use rdma_verbs::{Access, MappedFile, RemoteRegion, Segment, cm};
use std::fs::{self, File};
use std::time::Duration;

const PAGE: usize = 4096;
/// The writes that share one doorbell and one completion.
const BATCH: u32 = 4096;
/// The sender's word decides how much the receiver registers, up to this.
const LONGEST_FILE: u64 = 16 << 30;
/// A connection request holds this, and then the file's length.
const GREETING: &[u8] = b"transfer 1";
const TIMEOUT: Duration = Duration::from_secs(600);

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["send", address, path] => send(address, path),
        ["receive", address, path] => receive(address, path),
        _ => bail!("usage: transfer send|receive ADDRESS:PORT FILE"),
    }
}

fn send(address: &str, path: &str) -> Result<()> {
    let route = cm::resolve(address)?;
    let (pd, mut cq) = (route.context().alloc_pd()?, route.context().create_cq(BATCH)?);
    let mut qp = pd.rc_queue_pair(&cq).send_depth(BATCH).recv_depth(0).build()?;
    let file = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
    let file = MappedFile::new(&pd, &file, Access::empty())?;

    let connection =
        route.connect(&qp, &[GREETING, &(file.len() as u64).to_be_bytes()].concat())?;
    let descriptor = connection.private_data().get(..RemoteRegion::LEN).unwrap_or_default();
    let target = RemoteRegion::from_bytes(descriptor)?;

    let (mut pages, mut checksum) = (Vec::new(), crc32fast::Hasher::new());
    for offset in (0..file.len()).step_by(PAGE) {
        let page = &mut [0; PAGE][..PAGE.min(file.len() - offset)];
        file.read(offset, page)?;
        checksum.update(page);
        pages.push(Segment {
            local_offset: offset,
            remote_offset: offset as u64,
            length: page.len() as u32,
        });
    }
    let checksum = checksum.finalize();

    // The notice goes out with the last page, and arrives when every page has landed.
    let (mut rest, notice) = (&pages[..], checksum.to_be_bytes());
    while !rest.is_empty() {
        let posted =
            qp.send.post_write_segments_and_notify(file.clone(), target, rest, &notice, 0)?;
        cq.wait_one(TIMEOUT)?.result()?;
        rest = &rest[posted..];
    }
    // On iWARP a completion says only that the bytes have left, so the receiver hangs up first.
    connection.wait_closed(TIMEOUT)?;
    println!("sent {} bytes in {} pages, checksum {checksum:08x}", file.len(), pages.len());
    Ok(())
}

fn receive(address: &str, path: &str) -> Result<()> {
    let listener = cm::Listener::bind(address)?;
    println!("listening on {}", listener.local_addr());
    let request = listener.next(None)?;
    let length = request.private_data().strip_prefix(GREETING).and_then(<[u8]>::first_chunk);
    let length = u64::from_be_bytes(*length.context("the peer is not this version of `transfer`")?);
    ensure!(length <= LONGEST_FILE, "the file has {length} bytes, but the limit is {LONGEST_FILE}");

    let (pd, mut cq) = (request.context().alloc_pd()?, request.context().create_cq(1)?);
    let mut qp = pd.rc_queue_pair(&cq).send_depth(0).recv_depth(1).build()?;
    let target = pd.region(usize::try_from(length)?, Access::REMOTE_WRITE)?;
    qp.post_recv(pd.buffer(4)?, 0)?;
    request.accept(&qp, &target.remote()?.to_bytes())?;
    let notice = cq.wait_one(TIMEOUT)?;
    notice.result()?;

    // With the sender shut out, the region turns into an ordinary slice.
    drop(qp);
    let bytes = target.into_memory()?;
    let checksum = crc32fast::hash(&bytes);
    ensure!(notice.bytes() == checksum.to_be_bytes(), "the checksum differs from the sender's");
    fs::write(path, &bytes[..]).with_context(|| format!("cannot write {path:?}"))?;
    println!("received {length} bytes, checksum {checksum:08x}");
    Ok(())
}
