//! The chaos suite, and what the end-to-end tests share with it.

mod binary;

pub use binary::binary;
