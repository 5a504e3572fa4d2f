//! Allocations whose size a caller decides. Rust's own abort the process when they fail.

use crate::contract::{Error, ErrorKind};
use std::collections::VecDeque;
use std::io;
use zerocopy::FromZeros;

#[cold]
fn refusal<T>(count: usize) -> io::Error {
    let bytes = count.saturating_mul(size_of::<T>());
    let message = format_args!("cannot allocate {bytes} bytes; ask for less, or free some memory");
    Error::new(ErrorKind::Exhausted, "allocate", message).with_limits().into()
}

/// Gives a list room for `count` items in all.
pub fn make_room<T>(list: &mut Vec<T>, count: usize) -> io::Result<()> {
    list.try_reserve_exact(count.saturating_sub(list.len())).map_err(|_| refusal::<T>(count))
}

/// Gives a queue room for `count` items in all.
pub(crate) fn make_room_in_queue<T>(queue: &mut VecDeque<T>, count: usize) -> io::Result<()> {
    queue.try_reserve_exact(count.saturating_sub(queue.len())).map_err(|_| refusal::<T>(count))
}

/// An empty list with room for `count` items.
pub fn with_capacity<T>(count: usize) -> io::Result<Vec<T>> {
    let mut list = Vec::new();
    make_room(&mut list, count).map(|()| list)
}

/// `count` default items.
pub fn defaults<T: Default>(count: usize) -> io::Result<Box<[T]>> {
    let mut list = with_capacity(count)?;
    list.resize_with(count, T::default);
    Ok(list.into())
}

/// Zeros that take no memory until they are used.
pub(crate) fn zeros(count: usize) -> io::Result<Vec<u8>> {
    u8::new_vec_zeroed(count).map_err(|_| refusal::<u8>(count))
}
