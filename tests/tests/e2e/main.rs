//! End-to-end tests, on real processes. They are one binary, since each further one would be linked apart.

mod analysis;
mod backup;
mod baskets;
mod chaos;
mod formats;
mod grid;
mod harness;
mod keys;
mod membership;
mod metering;
mod overload;
mod runtime;
mod security;
mod servers;
mod streams;
mod tweets;
