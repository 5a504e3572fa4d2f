//! Reads sysfs, with errors that name the file.

use crate::contract::{Error, ErrorKind, Result};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::{fs, io};

/// The folder that holds `sys` and `dev`. Tests put a made-up tree there.
#[derive(Clone)]
pub(super) struct Root(pub(super) PathBuf);

impl Root {
    /// A device class, read on behalf of `verb`.
    pub(super) fn class(&self, verb: &'static str, class: &str) -> Folder {
        Folder { path: self.0.join("sys/class").join(class), verb }
    }

    /// Where the device node with this name belongs.
    pub(super) fn node(&self, name: &str) -> PathBuf {
        self.0.join("dev/infiniband").join(name)
    }
}

/// A sysfs folder.
pub(super) struct Folder {
    path: PathBuf,
    verb: &'static str,
}

impl Folder {
    pub(super) fn join(&self, name: impl AsRef<Path>) -> Self {
        Self { path: self.path.join(name), verb: self.verb }
    }

    pub(super) fn name(&self) -> Option<String> {
        Some(self.path.file_name()?.to_string_lossy().into_owned())
    }

    /// The folder that this one's links lead to, and those above it, nearest first.
    pub(super) fn ancestors(&self) -> Vec<Self> {
        let Ok(real) = fs::canonicalize(&self.path) else { return Vec::new() };
        real.ancestors().map(|path| Self { path: path.into(), verb: self.verb }).collect()
    }

    /// The names in the folder, in no order.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        fs::read_dir(&self.path)
            .and_then(|entries| entries.map(|entry| entry.map(name)).collect())
            .map_err(|cause| self.unreadable(cause))
    }

    /// A file's text, without its line end.
    pub(super) fn text(&self, name: impl AsRef<Path>) -> Result<String> {
        let file = self.join(name);
        let bytes = fs::read(&file.path).map_err(|cause| file.unreadable(cause))?;
        Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
    }

    pub(super) fn parse<T>(
        &self,
        name: impl AsRef<Path>,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T> {
        let text = self.text(&name)?;
        parse(&text).ok_or_else(|| {
            let message = format!("cannot make sense of {text:?} in {:?}", self.path.join(name));
            Error::new(ErrorKind::Other, self.verb, message)
        })
    }

    /// A decimal number, which may have a label after it, as in `4: ACTIVE`.
    pub(super) fn number<T: FromStr>(&self, name: impl AsRef<Path>) -> Result<T> {
        self.parse(name, |text| text.split(':').next()?.parse().ok())
    }

    /// The major and the minor number of the folder's character device.
    pub(super) fn device_number(&self) -> Result<(u32, u32)> {
        self.parse("dev", |text| {
            let (major, minor) = text.split_once(':')?;
            major.parse().ok().zip(minor.parse().ok())
        })
    }

    /// The last part of a link's target.
    pub(super) fn link_name(&self, name: &str) -> Option<String> {
        let target = fs::read_link(self.path.join(name)).ok()?;
        Some(target.file_name()?.to_string_lossy().into_owned())
    }

    fn unreadable(&self, cause: io::Error) -> Error {
        let error = Error::os(self.verb, cause);
        error.context(format_args!("cannot read {:?}", self.path))
    }
}

/// Turns one expected failure into `None`.
pub(super) fn unless<T>(errno: i32, read: Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.errno() == errno => Ok(None),
        read => read.map(Some),
    }
}
