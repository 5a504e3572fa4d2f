//! The macro that declares the ABI, and the record of it that `tests/headers.rs` checks.

/// One declaration, in the terms of the C headers.
#[derive(Debug)]
pub enum Declaration {
    Layout { c_type: &'static str, size: usize, fields: &'static [Field] },
    Constants { prefix: &'static str, values: &'static [(&'static str, u64)] },
}

/// A member of a struct or union.
#[derive(Debug)]
pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

/// Everything that the kernel's uapi headers define.
pub const IN_KERNEL_HEADERS: &[&[Declaration]] = &[
    crate::nldev::abi::DECLARED,
    crate::rxe::DECLARED,
    crate::siw::DECLARED,
    crate::ucma::abi::DECLARED,
    crate::uverbs::command::DECLARED,
    crate::uverbs::cq::DECLARED,
    crate::uverbs::datagram::DECLARED,
    crate::uverbs::device::DECLARED,
    crate::uverbs::doorbell::DECLARED,
    crate::uverbs::ioctl::DECLARED,
    crate::uverbs::memory::DECLARED,
    crate::uverbs::port::DECLARED,
    crate::uverbs::qp::DECLARED,
    crate::uverbs::srq::DECLARED,
];

/// What they define from Linux 6.2 on.
pub const SINCE_LINUX_6_2: &[&[Declaration]] = &[crate::uverbs::placement::DECLARED];

/// What is public only in `infiniband/verbs.h`.
pub const IN_VERBS_HEADER: &[&[Declaration]] = &[
    crate::libibverbs::device::DECLARED,
    crate::libibverbs::queues::DECLARED,
    crate::libibverbs::work::DECLARED,
    crate::uverbs::values::DECLARED,
];

/// The size of the field that `_reach` leads to.
pub const fn size_of_field<S, F>(_reach: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// C that compiles only if the headers agree with `declared`.
pub fn checks(declared: &[&[Declaration]]) -> String {
    let conditions = declared.iter().copied().flatten().flat_map(conditions);
    conditions.map(|condition| format!("_Static_assert({condition}, {condition:?});\n")).collect()
}

fn conditions(declaration: &Declaration) -> Vec<String> {
    match declaration {
        Declaration::Constants { prefix, values } => {
            values.iter().map(|(name, value)| format!("{prefix}{name} == {value}ull")).collect()
        }
        Declaration::Layout { c_type, size, fields } => {
            let mut conditions = vec![format!("sizeof({c_type}) == {size}")];
            for field in *fields {
                let name = field.name.trim_start_matches("r#");
                conditions.push(format!("offsetof({c_type}, {name}) == {}", field.offset));
                // Newer kernels carve fields out of reserved space.
                if name != "reserved" {
                    conditions.push(format!("sizeof((({c_type} *)0)->{name}) == {}", field.size));
                }
            }
            conditions
        }
    }
}

/// Declares a module's share of the ABI, and records it in that module's `DECLARED`. A record
/// that is in no list above does not compile.
///
/// - `struct Name = "C type" { field: Type, }` is plain data that converts to and from bytes.
/// - `union` is the same for a union, and `slot` for a struct that holds one. Neither converts
///   to bytes.
/// - `constants name: Type = "C_PREFIX_" { NAME = value, }` is a module of constants.
macro_rules! abi {
    ($($(#[$meta:meta])* $kind:ident $name:ident $(: $type:ty)? = $c:literal $body:tt)*) => {
        $($crate::declare::item! { $(#[$meta])* $kind $name $(: $type)? = $c $body })*

        #[deny(dead_code)]
        pub(crate) const DECLARED: &[$crate::declare::Declaration] =
            &[$($crate::declare::record!($kind $name $c $body)),*];
    };
}

macro_rules! item {
    ($(#[$meta:meta])* constants $name:ident: $type:ty = $prefix:literal {
        $($(#[$doc:meta])* $constant:ident = $value:expr,)*
    }) => {
        $(#[$meta])*
        pub mod $name {
            $(
                $(#[$doc])*
                #[doc = concat!("`", $prefix, stringify!($constant), "`")]
                pub const $constant: $type = $value;
            )*
        }
    };
    ($(#[$meta:meta])* struct $name:ident = $c:literal $body:tt) => {
        $crate::declare::item! {
            $(#[$meta])*
            #[derive(Debug, Default, PartialEq, Eq, zerocopy::IntoBytes)]
            @struct $name = $c $body
        }
    };
    ($(#[$meta:meta])* slot $name:ident = $c:literal $body:tt) => {
        $crate::declare::item! { $(#[$meta])* @struct $name = $c $body }
    };
    ($(#[$meta:meta])* union $name:ident = $c:literal $body:tt) => {
        $crate::declare::item! { $(#[$meta])* @union $name = $c $body }
    };
    ($(#[$meta:meta])* @$keyword:tt $name:ident = $c:literal {
        $($(#[$doc:meta])* $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[doc = concat!("\n\nIn C: `", $c, "`.")]
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub $keyword $name {
            $(
                $(#[$doc])*
                #[doc = concat!("The kernel's `", stringify!($field), "`.")]
                pub $field: $type,
            )*
        }
    };
}

macro_rules! record {
    (constants $name:ident $prefix:literal {
        $($(#[$doc:meta])* $constant:ident = $value:expr,)*
    }) => {
        $crate::declare::Declaration::Constants {
            prefix: $prefix,
            values: &[$((stringify!($constant), $name::$constant as u64)),*],
        }
    };
    ($kind:ident $name:ident $c:literal { $($(#[$doc:meta])* $field:ident: $type:ty,)* }) => {
        $crate::declare::Declaration::Layout {
            c_type: $c,
            size: size_of::<$name>(),
            fields: &[$($crate::declare::Field {
                name: stringify!($field),
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*],
        }
    };
}

pub(crate) use {abi, item, record};
