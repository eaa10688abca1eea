//! End-to-end tests, on real processes. They are one binary, since each further one would be linked apart.

mod analysis;
mod baskets;
mod chaos;
mod grid;
mod harness;
mod membership;
mod metering;
mod runtime;
mod servers;
mod tweets;
