//! The pipelines, which are clients of the grid.
//!
//! [`metering`] keeps exact totals of the readings that [`files`] reads, and [`baskets`] stores those readings.
//! [`tweets`] loads a feed into a database. Their stages run on the [`runtime`] and open their databases through
//! [`store`], and [`backup`] copies them together with the grid.

pub mod backup;
pub mod baskets;
mod compute;
mod fence;
pub mod files;
pub mod metering;
mod name_table;
pub mod runtime;
pub mod store;
pub mod tweets;
mod varint;
