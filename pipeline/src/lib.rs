
pub mod baskets;
pub mod files;
pub mod metering;
pub mod runtime;
pub mod store;
pub mod tweets;
