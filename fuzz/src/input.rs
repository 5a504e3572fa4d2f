//! Shapes a fuzzer's bytes into messages, and checks how they are refused.

use std::fmt::Display;

/// The first `N` bytes, with zeros after a shorter input.
pub fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// A valid message with the bits of `damage` flipped, so that a fuzzer starts behind its checks.
///
/// The first byte of `damage` may also make it shorter or longer, but never empty.
pub fn damaged(valid: &[u8], damage: &[u8]) -> Vec<u8> {
    let mut message = valid.to_vec();
    let [stretch, flips @ ..] = damage else { return message };
    if let Some(sixteenths) = stretch.checked_sub(224) {
        message.resize((valid.len() * usize::from(sixteenths) / 16).max(1), 0);
    }
    message.iter_mut().zip(flips).for_each(|(byte, flip)| *byte ^= flip);
    message
}

/// Checks that an error shows nothing that a terminal would obey.
pub fn assert_printable(error: impl Display) {
    let text = format!("{error:#}");
    assert!(!text.contains(char::is_control), "{text:?}");
}

/// What a parser has taken. A refusal must be printable.
pub fn taken<T>(outcome: Result<T, impl Display>) -> Option<T> {
    outcome.map_err(assert_printable).ok()
}
