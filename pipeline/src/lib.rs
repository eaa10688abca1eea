
pub mod metering;
pub mod runtime;
