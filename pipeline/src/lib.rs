
pub mod metering;
pub mod runtime;
pub mod store;
