use rdma_verbs::Region;

pub fn misuse(region: &Region) -> &[u8] {
    region
}

fn main() {}
