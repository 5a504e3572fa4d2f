use rdma_verbs::Frozen;

pub fn misuse(frozen: &mut Frozen) {
    frozen[0] = 1;
}

fn main() {}
