//! The metering pipeline.

pub mod decimal;
pub mod names;
pub mod record;
pub mod row;
