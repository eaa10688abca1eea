pub mod backup;
pub mod baskets;
pub mod files;
pub mod metering;
mod name_table;
pub mod runtime;
pub mod store;
pub mod tweets;
mod varint;
