//! Finds out by trying what no query reports of an adapter.

use super::context::Context;
use super::domain::ProtectionDomain;
use crate::contract::{
    Capabilities, Context as _, CqRequest, Features, NewCompletionQueue, ProtectionDomain as _,
    QpRequest, QpType, QueueLimits, Result,
};

/// The inline limits to try, from the highest.
const INLINE_BYTES: [u32; 9] = [1024, 768, 512, 256, 128, 96, 64, 32, 16];

/// Adds to `known` by making and destroying a few small objects.
pub(super) fn complete(context: &Context, mut known: Capabilities) -> Result<Capabilities> {
    let pd = ProtectionDomain::new(&context.session)?;
    let request = CqRequest { capacity: 2, channel: None, token: 0, vector: 0 };
    let NewCompletionQueue { control: cq, mut ring, capacity } = context.create_cq(&request)?;
    let makes = |qp_type, inline_bytes| {
        let limits = QueueLimits {
            send_depth: 1,
            recv_depth: 1,
            send_pieces: 1,
            recv_pieces: 1,
            inline_bytes,
        };
        let (send_cq, recv_cq) = (&*cq, &*cq);
        pd.create_qp(&QpRequest { qp_type, token: 0, srq: None, send_cq, recv_cq, limits }).is_ok()
    };
    let service = if makes(QpType::RC, 0) { QpType::RC } else { QpType::UD };
    known.max_inline_data =
        INLINE_BYTES.into_iter().find(|bytes| makes(service, *bytes)).unwrap_or(0);
    known.features.set(Features::UNRELIABLE_CONNECTED, makes(QpType::UC, 0));
    known.features.set(Features::DATAGRAMS, makes(QpType::UD, 0));
    known.features.set(Features::CQ_RESIZE, cq.resize(&mut ring, capacity + 1).is_ok());
    known.features.set(Features::DMA_BUF, pd.takes_dma_bufs());
    Ok(known)
}
