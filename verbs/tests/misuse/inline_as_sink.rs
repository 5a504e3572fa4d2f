use rdma_verbs::{Inline, RemoteRegion, Request};

pub fn misuse(inline: Inline<'_>, from: RemoteRegion) {
    let _ = Request::read(inline, from);
}

fn main() {}
