//! Builds `fake.c`, and reaches its adapters and its own functions.

use anyhow::{Result, ensure};
use rdma_verbs::{Context, Device, NativeHandle, Transport, testing};
use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// Builds it with one macro defined.
pub fn build(variant: &str) -> Result<PathBuf> {
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("fake-{variant}.so"));
    let output = Command::new("cc")
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/system"))
        .args([
            "-Wall",
            "-shared",
            "-fPIC",
            "-Wl,--version-script=fake.map",
            "fake.c",
            "-D",
            variant,
        ])
        .arg("-o")
        .arg(&library)
        .output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(library)
}

pub static LIBRARY: LazyLock<PathBuf> =
    LazyLock::new(|| build("PLAIN").expect("it needs a C compiler and libibverbs' headers"));

pub fn device(library: &Path, name: &str) -> Device {
    let transport = if name.contains("iw") { Transport::IWARP } else { Transport::INFINIBAND };
    // SAFETY: a build of `fake.c` keeps the ABI, and each test keeps its context to one thread.
    unsafe { testing::adapter(library, name, 0, transport) }
}

pub fn open(name: &str) -> Result<Context> {
    Ok(device(&LIBRARY, name).open()?)
}

/// One of the library's own functions, as a vendor's would be called.
///
/// # Safety
///
/// `F` is its type, and a device of the library has been opened.
pub unsafe fn vendor<F: Copy>(name: &str) -> F {
    // SAFETY: the caller vouches for the type, and the provider never unloads the library.
    unsafe { *libloading::Library::new(&*LIBRARY).unwrap().get(name.as_bytes()).unwrap() }
}

/// Has the library refuse the `nth` request from now, once.
pub fn refuse(context: &Context, nth: c_int, errno: c_int) {
    // SAFETY: that is its type.
    let refuse = unsafe { vendor::<extern "C" fn(NativeHandle, c_int, c_int)>("fake_refuse") };
    refuse(context.native_handle(), nth, errno);
}
