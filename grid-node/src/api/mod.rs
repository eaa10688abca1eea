//! The public gRPC services. They check requests and name outcomes; the work is done in `grid`.

mod cluster;
mod grid;
mod stream;

use crate::host::HostHandle;

#[derive(Clone)]
pub struct Api {
    pub host: HostHandle,
}
