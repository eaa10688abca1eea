use std::cmp::Ordering;
use std::ops::Deref;
use std::sync::Arc;

/// Enough for a UUID, and with the length and the tag it makes 40 bytes.
const INLINE_BYTES: usize = 38;

/// Bytes that need no allocation if they are few. A table of them is searched without following a pointer per key.
#[derive(Clone)]
pub enum SmallBytes {
    Inline(u8, [u8; INLINE_BYTES]),
    /// Shared with the history and the next checkpoint.
    Heap(Arc<[u8]>),
}

/// About what bytes of this length take besides their place in a table.
pub fn heap_bytes(len: usize) -> usize {
    const COUNTS_BYTES: usize = 16;
    // The allocator rounds up, by an eighth on average.
    if len <= INLINE_BYTES { 0 } else { COUNTS_BYTES + len + len / 8 }
}

impl From<&[u8]> for SmallBytes {
    fn from(bytes: &[u8]) -> Self {
        let mut inline = [0; INLINE_BYTES];
        match inline.get_mut(..bytes.len()) {
            Some(room) => room.copy_from_slice(bytes),
            None => return Self::Heap(bytes.into()),
        }
        Self::Inline(bytes.len() as u8, inline)
    }
}

impl Deref for SmallBytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Inline(len, bytes) => &bytes[..usize::from(*len)],
            Self::Heap(bytes) => bytes,
        }
    }
}

impl AsRef<[u8]> for SmallBytes {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Ord for SmallBytes {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        // Comparing words takes no call to memcmp. The padding is zeros, so it sorts before any longer key.
        let (Self::Inline(our_len, ours), Self::Inline(their_len, theirs)) = (self, other) else {
            return (**self).cmp(&**other);
        };
        for (ours, theirs) in words(ours).zip(words(theirs)) {
            if ours != theirs {
                return ours.cmp(&theirs);
            }
        }
        our_len.cmp(their_len)
    }
}

/// The last overlaps the one before it.
#[inline]
fn words(bytes: &[u8; INLINE_BYTES]) -> impl Iterator<Item = u64> {
    bytes.as_chunks().0.iter().chain(bytes.last_chunk()).map(|word| u64::from_be_bytes(*word))
}

impl PartialOrd for SmallBytes {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for SmallBytes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for SmallBytes {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_sort_as_their_bytes_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let shared = vec![0; random.usize(..42)];
            let [a, b] =
                [(); 2].map(|()| [shared.clone(), (0..random.usize(..4)).map(|_| random.u8(..3)).collect()].concat());
            assert_eq!(SmallBytes::from(&*a).cmp(&SmallBytes::from(&*b)), a.cmp(&b), "{a:?} {b:?}");
        }
    }
}
