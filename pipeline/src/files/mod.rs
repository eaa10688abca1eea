//! Reads files of readings, and dictionaries, as utilities and spreadsheets write them.
//!
//! A file gives the same result as a clean one would, or an error that names the flag that settles the doubt. Bytes
//! become text in `input`, rows in `table`, and readings in `rows`; `readings` surveys a file before any of it is
//! loaded. A plain row costs no allocation, and memory does not grow with the length of a file of readings.
//!
//! The survey sees only the start of a long file, unless the order of day and month or the decimal mark is in doubt.
//! What it would have refused further down stops the load there.

mod batch;
mod choice;
mod columns;
mod dictionary;
mod header;
mod input;
mod interval;
mod names;
mod number;
mod options;
mod readings;
mod rows;
mod sense;
mod spelling;
mod split;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod zone;

pub use batch::{Call, Lanes};
pub use dictionary::{DictionaryFile, level_name};
pub use input::Input;
pub use names::tidy;
pub use options::{ReadingOptions, TextOptions};
pub use readings::ReadingsFile;
pub use rows::{Event, Reading};
