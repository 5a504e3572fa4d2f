//! What a context has found out about a port, so that each connection need not ask again.

use crate::{GidEntry, PortAttributes};

#[derive(Default)]
pub(crate) struct Findings {
    /// From the latest query.
    pub(crate) attributes: Option<PortAttributes>,
    /// rxe's network namespace was found in order. The device ends if its interface leaves it.
    pub(crate) has_namespace: bool,
    /// The GID table as last read, which only hints at the slot to ask for.
    pub(super) table: Vec<GidEntry>,
}
