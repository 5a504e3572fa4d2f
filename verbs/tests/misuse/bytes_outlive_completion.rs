use rdma_verbs::Completion;

pub fn misuse(completion: Completion) -> u8 {
    let bytes = completion.bytes();
    drop(completion);
    bytes[0]
}

fn main() {}
