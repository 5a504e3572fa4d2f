//! The layouts and values of rdma-core's public headers, with pointers that lead to our objects.

mod cm;

pub use cm::*;
pub(crate) use rdma_verbs_sys::copy_fields;
pub use rdma_verbs_sys::libibverbs::*;

use crate::object::Handle;
use crate::verbs;
use rdma_verbs_sys::libibverbs as shared;

#[derive(Clone, Copy)]
pub enum Handles {}

// SAFETY: a handle is a pointer that is never null.
unsafe impl Pointers for Handles {
    type Device = Option<verbs::DeviceHandle>;
    type Pd = Option<Handle<verbs::Pd>>;
    type Mr = Option<Handle<verbs::Mr>>;
    type Mw = Option<Handle<verbs::Mw>>;
    type Ah = Option<Handle<verbs::Ah>>;
    type Channel = Option<Handle<verbs::Channel>>;
    type Cq = Option<Handle<verbs::Cq>>;
    type Srq = Option<Handle<verbs::Srq>>;
    type Piece = rdma_verbs::raw::Sge;
}

macro_rules! with_handles {
    ($($name:ident)*) => { $(pub type $name = shared::$name<Handles>;)* };
}

with_handles! {
    Context ExtendedContext Mr Mw Ah Cq CqInitAttr Srq SrqInitAttrEx QpBase Qp QpInitAttr
    QpInitAttrEx RecvWr SendWr BindInfo MwBind
}

#[cfg(test)]
mod tests {
    use rdma_verbs_sys::declare::checks;
    use std::process::Command;

    const HEADERS: [&str; 3] = ["infiniband/verbs.h", "rdma/ib_user_sa.h", "rdma/rdma_cma.h"];

    #[test]
    fn connection_layouts_are_those_of_the_system_headers() {
        let source = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source + &checks(&[super::cm::DECLARED])).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
