use super::lock;
use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};

/// Shares one value for each key among its users, for as long as it has any.
pub(super) struct WeakMap<T>(Mutex<HashMap<u64, Weak<T>>>);

impl<T> Default for WeakMap<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> WeakMap<T> {
    pub(super) fn get_or_make(
        &self,
        key: u64,
        make: impl FnOnce() -> io::Result<Arc<T>>,
    ) -> io::Result<Arc<T>> {
        let mut values = lock(&self.0);
        if let Some(value) = values.get(&key).and_then(Weak::upgrade) {
            return Ok(value);
        }
        let value = make()?;
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
        }
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }

    /// No less than the number of values in use.
    pub(super) fn len(&self) -> usize {
        lock(&self.0).len()
    }
}
