use rdma_verbs::raw::{MemoryRegion, RemoteAddress};

pub fn misuse(mr: &MemoryRegion) -> RemoteAddress {
    RemoteAddress { address: mr.address(), key: mr.local_key() }
}

fn main() {}
