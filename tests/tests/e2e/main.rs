//! End-to-end tests, on real processes. They are one binary, since each further one would be linked apart.

mod harness;
