//! The layouts and values of rdma-core's public headers. A test checks each against the system's.

mod cm;
mod device;
mod queues;
mod work;

pub use {cm::*, device::*, queues::*, work::*};

/// A pointer to a function of ours, or to something that only C looks at.
pub type Opaque = *const std::ffi::c_void;

/// Declares a module's structs and constants, and a function that lists the C conditions which hold
/// if they are right.
///
/// `field as "a.b"` names a member that C spells otherwise. All zeros is a value of every struct.
macro_rules! declare {
    (
        $conditions:ident;
        constants { $($constant:ident = $value:expr),* $(,)? }
        $($name:ident = $c:literal { $($field:ident $(as $member:literal)?: $type:ty),* $(,)? })*
    ) => {
        $(pub const $constant: u32 = $value;)*
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub struct $name {
                $(pub $field: $type),*
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: its fields are integers and pointers that may be null.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        #[cfg(test)]
        #[deny(dead_code)]
        pub(super) fn $conditions() -> Vec<String> {
            let mut all = vec![$(format!("{} == {}", stringify!($constant), $constant)),*];
            $(
                all.push(format!("sizeof({}) == {}", $c, size_of::<$name>()));
                $(
                    let member = [$($member,)? stringify!($field)][0];
                    let (offset, size) = (std::mem::offset_of!($name, $field), size_of::<$type>());
                    all.push(format!("offsetof({}, {member}) == {offset}", $c));
                    all.push(format!("sizeof((({} *)0)->{member}) == {size}", $c));
                )*
            )*
            all
        }
    };
}

use declare;

/// Copies fields that have one name in two structs.
macro_rules! copy_fields {
    ($to:expr, $from:expr; $($field:ident)*) => { $($to.$field = $from.$field as _;)* };
}

pub(crate) use copy_fields;

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    const HEADERS: [&str; 3] = ["infiniband/verbs.h", "rdma/ib_user_sa.h", "rdma/rdma_cma.h"];

    #[test]
    fn layouts_are_those_of_the_system_headers() {
        let conditions =
            [cm_conditions(), device_conditions(), queue_conditions(), work_conditions()];
        let mut source = HEADERS.map(|header| format!("#include <{header}>\n")).concat();
        source.extend(conditions.concat().iter().map(|c| format!("_Static_assert({c}, {c:?});\n")));
        let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
        std::fs::write(&file, source).unwrap();
        let output = Command::new("cc").arg("-fsyntax-only").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
}
