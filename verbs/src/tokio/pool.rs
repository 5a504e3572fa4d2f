use crate::Buffer;
use std::future::poll_fn;
use std::sync::Arc;
use tokio::sync::Mutex;

/// A [pool](crate::BufferPool) that tasks share and wait on. Make it with `from`.
#[derive(Clone, Debug)]
pub struct BufferPool(Arc<Mutex<crate::BufferPool>>);

impl BufferPool {
    /// Takes an empty buffer, as soon as there is one. Tasks are served in turn.
    pub async fn take(&self) -> Buffer {
        let mut pool = self.0.lock().await;
        poll_fn(|cx| pool.poll_take(cx)).await
    }

    /// Takes an empty buffer if there is one, and no other task is before this one.
    pub fn try_take(&self) -> Option<Buffer> {
        self.0.try_lock().ok()?.take().ok()
    }
}

impl From<crate::BufferPool> for BufferPool {
    fn from(pool: crate::BufferPool) -> Self {
        Self(Arc::new(Mutex::new(pool)))
    }
}
