//! The macro that declares a C library's structs, and the two unions among them.

use super::{Atomic, Plain, Pointers, Rdma, Ud};

/// Declares a module's structs and constants, and records them in its `DECLARED`.
///
/// `field as "a.b"` names a member that C spells otherwise. `Name<P>` is generic over
/// [`Pointers`]. All zeros is a value of every struct.
#[macro_export]
macro_rules! c_declarations {
    (
        constants { $($constant:ident = $value:expr),* $(,)? }
        $($name:ident $(<$p:ident>)? = $c:literal {
            $($field:ident $(as $member:literal)?: $type:ty),* $(,)?
        })*
    ) => {
        $(pub const $constant: u32 = $value;)*
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name $(<$p: $crate::libibverbs::Pointers = $crate::libibverbs::Plain>)? {
                $(pub $field: $type),*
            }

            impl $(<$p: $crate::libibverbs::Pointers>)? Default for $name $(<$p>)? {
                fn default() -> Self {
                    // SAFETY: its fields are integers and pointers that may be null.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[allow(dead_code)]
        pub(crate) const DECLARED: &[$crate::declare::Declaration] = &[
            $crate::declare::Declaration::Constants {
                prefix: "",
                values: &[$((stringify!($constant), $constant as u64)),*],
            },
            $($crate::declare::Declaration::Layout {
                c_type: $c,
                size: size_of::<$name>(),
                fields: &[$($crate::declare::Field {
                    name: [$($member,)? stringify!($field)][0],
                    offset: std::mem::offset_of!($name, $field),
                    size: $crate::declare::size_of_field(|all: &$name| &all.$field),
                }),*],
            }),*
        ];
    };
}

/// Copies fields that have one name in two structs.
#[macro_export]
macro_rules! copy_fields {
    ($to:expr, $from:expr; $($field:ident)*) => { $($to.$field = $from.$field as _;)* };
}

/// `union ibv_gid`, which is aligned as its two halves are.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Gid(pub [u8; 16]);

/// The part of a send request that its opcode and its queue pair's type give a meaning.
#[derive(Clone, Copy)]
#[repr(C)]
pub union Operands<P: Pointers = Plain> {
    pub rdma: Rdma,
    pub atomic: Atomic,
    pub ud: Ud<P>,
}
