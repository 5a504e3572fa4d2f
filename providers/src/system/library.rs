//! Loads libibverbs, and binds the versions of its functions whose layouts we know.

use crate::contract::{Error, ErrorKind, Result};
use crate::machine::Quoted;
use rdma_verbs_sys::libibverbs::*;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::path::{Path, PathBuf};
use std::{env, fmt, mem, ptr};

const VERB: &str = "open_device";
const SONAME: &str = "libibverbs.so.1";

/// Names another file to load.
const FILE_VARIABLE: &str = "RDMA_VERBS_LIBIBVERBS";

/// Only this project's own C library exports it.
const OWN_MARK: &CStr = c"rdma_verbs_c_library";

macro_rules! functions {
    ($($version:literal { $($name:ident($($argument:ty),*) $(-> $result:ty)?;)* })*) => {
        /// A loaded libibverbs. It is never unloaded, as its plug-ins cannot be.
        pub(crate) struct Library {
            pub(super) file: PathBuf,
            $($(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*)*
        }

        impl Library {
            /// # Safety
            ///
            /// `handle` is that of a libibverbs.
            #[allow(clippy::missing_transmute_annotations)]
            unsafe fn bind(handle: *mut c_void, file: &Path) -> Result<Self> {
                let find = |name: &'static str, version: &CStr| {
                    let name = CStr::from_bytes_with_nul(name.as_bytes()).expect("it ends in one");
                    // SAFETY: the caller vouches for the handle.
                    let address = unsafe { versioned_symbol(handle, name, version) };
                    if address.is_null() { Err(too_old(file, name, version)) } else { Ok(address) }
                };
                Ok(Self {
                    file: file.into(),
                    $($($name: {
                        let address = find(concat!(stringify!($name), "\0"), $version)?;
                        // SAFETY: a name and a version fix a signature.
                        unsafe { mem::transmute(address) }
                    },)*)*
                })
            }
        }
    };
}

functions! {
    c"IBVERBS_1.0" {
        ibv_create_comp_channel(*mut Context) -> *mut Channel;
        ibv_destroy_comp_channel(*mut Channel) -> c_int;
    }
    c"IBVERBS_1.1" {
        ibv_get_device_list(*mut c_int) -> *mut *mut Device;
        ibv_free_device_list(*mut *mut Device);
        ibv_get_device_name(*mut Device) -> *const c_char;
        ibv_open_device(*mut Device) -> *mut Context;
        ibv_close_device(*mut Context) -> c_int;
        ibv_query_pkey(*mut Context, u8, c_int, *mut u16) -> c_int;
        ibv_get_async_event(*mut Context, *mut AsyncEvent) -> c_int;
        ibv_ack_async_event(*mut AsyncEvent);
        ibv_alloc_pd(*mut Context) -> *mut Pd;
        ibv_dealloc_pd(*mut Pd) -> c_int;
        ibv_dereg_mr(*mut Mr) -> c_int;
        ibv_create_cq(*mut Context, c_int, Opaque, *mut Channel, c_int) -> *mut Cq;
        ibv_resize_cq(*mut Cq, c_int) -> c_int;
        ibv_destroy_cq(*mut Cq) -> c_int;
        ibv_get_cq_event(*mut Channel, *mut *mut Cq, *mut Opaque) -> c_int;
        ibv_ack_cq_events(*mut Cq, c_uint);
        ibv_create_srq(*mut Pd, *mut SrqInitAttr) -> *mut Srq;
        ibv_modify_srq(*mut Srq, *mut SrqAttr, c_uint) -> c_int;
        ibv_query_srq(*mut Srq, *mut SrqAttr) -> c_int;
        ibv_destroy_srq(*mut Srq) -> c_int;
        ibv_create_qp(*mut Pd, *mut QpInitAttr) -> *mut QpBase;
        ibv_modify_qp(*mut QpBase, *mut QpAttr, c_uint) -> c_int;
        ibv_query_qp(*mut QpBase, *mut QpAttr, c_uint, *mut QpInitAttr) -> c_int;
        ibv_destroy_qp(*mut QpBase) -> c_int;
        ibv_create_ah(*mut Pd, *mut AhAttr) -> *mut Ah;
        ibv_destroy_ah(*mut Ah) -> c_int;
        ibv_attach_mcast(*mut QpBase, *const Gid, u16) -> c_int;
        ibv_detach_mcast(*mut QpBase, *const Gid, u16) -> c_int;
    }
    c"IBVERBS_1.8" {
        ibv_reg_mr_iova2(*mut Pd, *mut u8, usize, u64, c_uint) -> *mut Mr;
    }
    c"IBVERBS_1.11" {
        _ibv_query_gid_table(*mut Context, *mut GidEntry, usize, u32, usize) -> isize;
    }
    c"IBVERBS_1.12" {
        ibv_reg_dmabuf_mr(*mut Pd, u64, usize, u64, c_int, c_uint) -> *mut Mr;
    }
}

impl Library {
    /// Loads the file that the environment names, or else the one that the linker finds.
    pub(crate) fn load() -> Result<Self> {
        // SAFETY: it has no preconditions.
        let is_set_id = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        match env::var_os(FILE_VARIABLE).filter(|file| !file.is_empty() && !is_set_id) {
            Some(file) => Self::load_from(file.as_ref())
                .map_err(|error| error.context(format_args!("{FILE_VARIABLE} is set to {file:?}"))),
            None => Self::load_from(SONAME.as_ref()),
        }
    }

    pub(super) fn load_from(file: &Path) -> Result<Self> {
        // glibc would load a second C library beside the program's, and the two share no state.
        if cfg!(target_feature = "crt-static") {
            return Err(unsupported(
                "the device needs libibverbs, which a statically linked program cannot load; build \
                 without `+crt-static`",
            ));
        }
        // Plug-ins bind to whichever libibverbs came first, so a second one would find no driver.
        // SAFETY: that is a handle.
        if unsafe { is_own(libc::RTLD_DEFAULT) } {
            return Err(unsupported(format_args!(
                "this program runs on rdma-verbs' own {SONAME}, which cannot drive an adapter; take \
                 that folder out of LD_LIBRARY_PATH"
            )));
        }
        let handle = open(file)?;
        // SAFETY: it was just opened.
        if unsafe { is_own(handle) } {
            return Err(unsupported(format_args!(
                "{} is rdma-verbs' own C library, which cannot drive an adapter; take its folder out \
                 of LD_LIBRARY_PATH, or name rdma-core's in {FILE_VARIABLE}",
                Quoted(file)
            )));
        }
        // SAFETY: the machine or its user says that this is libibverbs.
        unsafe { Self::bind(handle, file) }
    }
}

#[cfg(feature = "system")]
fn open(file: &Path) -> Result<*mut c_void> {
    use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
    // SAFETY: libibverbs' initialisers are harmless, and its finalisers run only at the exit.
    let opened = unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
    opened.map(Library::into_raw).map_err(|cause| {
        unsupported(format_args!(
            "the device needs libibverbs, which does not load ({}); install rdma-core (on Debian, \
             ibverbs-providers)",
            cause.to_string().escape_debug()
        ))
    })
}

#[cfg(not(feature = "system"))]
fn open(_file: &Path) -> Result<*mut c_void> {
    Err(unsupported("the device needs libibverbs; build with rdma-verbs' feature `system`"))
}

/// # Safety
///
/// `handle` is one that `dlsym` takes.
unsafe fn is_own(handle: *mut c_void) -> bool {
    // SAFETY: the caller vouches for the handle.
    !ptr::eq(unsafe { libc::dlsym(handle, OWN_MARK.as_ptr()) }, ptr::null())
}

/// # Safety
///
/// As for [`is_own`].
unsafe fn versioned_symbol(handle: *mut c_void, name: &CStr, _version: &CStr) -> *mut c_void {
    // SAFETY: the caller vouches for the handle. Only glibc has more than the default version.
    unsafe {
        #[cfg(target_env = "gnu")]
        return libc::dlvsym(handle, name.as_ptr(), _version.as_ptr());
        #[cfg(not(target_env = "gnu"))]
        return libc::dlsym(handle, name.as_ptr());
    }
}

fn too_old(file: &Path, name: &CStr, version: &CStr) -> Error {
    let (name, version) = (name.to_string_lossy(), version.to_string_lossy());
    unsupported(format_args!(
        "{} lacks {name} of {version}; it must be the libibverbs of rdma-core 34 or later",
        Quoted(file)
    ))
}

fn unsupported(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unsupported, VERB, message)
}
