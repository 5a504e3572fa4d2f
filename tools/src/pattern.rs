//! The contents of checked messages.

/// Bytes that depend on both the message and the place, and are the same on every machine.
pub fn generate(number: u64, bytes: &mut [u8]) {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mut state = number.wrapping_add(1).wrapping_mul(ODD);
    for chunk in bytes.chunks_mut(size_of::<u64>()) {
        state = (state ^ (state >> 29)).wrapping_mul(ODD);
        chunk.copy_from_slice(&state.to_be_bytes()[..chunk.len()]);
    }
}
