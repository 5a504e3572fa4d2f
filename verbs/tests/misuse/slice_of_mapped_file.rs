pub fn misuse(file: &rdma_verbs::MappedFile) -> &[u8] {
    file
}

fn main() {}
