struct Borrowed<'a>(&'a [u8]);

impl rdma_verbs::Source for Borrowed<'_> {}

fn main() {}
