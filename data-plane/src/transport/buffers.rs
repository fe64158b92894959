//! Each thread's spare buffers. A connection holds one only while there are bytes in it.

use std::cell::RefCell;

pub const SMALL: usize = 16 << 10;
pub const LARGE: usize = 256 << 10;
const SPARE_BYTES: usize = 2 << 20;

thread_local! {
    static SPARE: RefCell<[Vec<Vec<u8>>; 2]> = const { RefCell::new([Vec::new(), Vec::new()]) };
}

/// `size` is `SMALL` or `LARGE`.
#[inline]
pub fn take(size: usize) -> Vec<u8> {
    let spare = SPARE.with_borrow_mut(|spare| spare[usize::from(size == LARGE)].pop());
    spare.unwrap_or_else(|| Vec::with_capacity(size))
}

/// Leaves an empty vector in the buffer's place.
#[inline]
pub fn give_back(buffer: &mut Vec<u8>) {
    let mut buffer = std::mem::take(buffer);
    if let size @ (SMALL | LARGE) = buffer.capacity() {
        buffer.clear();
        SPARE.with_borrow_mut(|spare| {
            let spare = &mut spare[usize::from(size == LARGE)];
            if spare.len() * size < SPARE_BYTES {
                spare.push(buffer);
            }
        });
    }
}
