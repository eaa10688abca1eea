//! End-to-end tests, on real processes. They are one binary, since each further one would be linked apart.

mod analysis;
mod harness;
mod metering;
mod baskets;
mod chaos;
mod grid;
mod servers;
mod runtime;
mod tweets;
