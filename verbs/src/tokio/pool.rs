use crate::Buffer;
use crate::lock;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};

/// A [pool](crate::BufferPool) that tasks share and wait on. Make it with `from`.
#[derive(Clone, Debug)]
pub struct BufferPool(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    pool: Mutex<crate::BufferPool>,
    turn: tokio::sync::Mutex<()>,
}

impl BufferPool {
    /// Takes an empty buffer, as soon as there is one. Tasks are served in turn.
    pub async fn take(&self) -> Buffer {
        let _turn = self.0.turn.lock().await;
        poll_fn(|cx| self.pool().poll_take(cx)).await
    }

    /// Takes an empty buffer if there is one, ahead of the tasks that wait.
    pub fn try_take(&self) -> Option<Buffer> {
        self.pool().take().ok()
    }

    fn pool(&self) -> MutexGuard<'_, crate::BufferPool> {
        lock(&self.0.pool)
    }
}

impl From<crate::BufferPool> for BufferPool {
    fn from(pool: crate::BufferPool) -> Self {
        Self(Arc::new(Inner { pool: Mutex::new(pool), turn: tokio::sync::Mutex::default() }))
    }
}
