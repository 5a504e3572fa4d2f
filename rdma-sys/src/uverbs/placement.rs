//! Flush and atomic write, which Linux 6.2 added.

use crate::declare::abi;

abi! {
    /// Their opcodes.
    constants placement_opcode: u32 = "IB_UVERBS_WR_" {
        FLUSH = 14,
        ATOMIC_WRITE = 15,
    }

    /// The bits of a device that has them.
    constants placement_cap: u64 = "IB_UVERBS_DEVICE_" {
        FLUSH_GLOBAL = 1 << 38,
        ATOMIC_WRITE = 1 << 40,
    }

    /// How far a flush takes earlier writes, and which bytes it covers.
    constants flush: u8 = "IB_FLUSH_" {
        GLOBAL = 1 << 0,
        PERSISTENT = 1 << 1,
        RANGE = 0,
        MR = 1,
    }

    /// The operands of a flush in rxe's send ring.
    slot RxeFlush = "__typeof__(((struct rxe_send_wr *)0)->wr.flush)" {
        remote_addr: u64,
        length: u32,
        rkey: u32,
        r#type: u8,
        level: u8,
    }
}
