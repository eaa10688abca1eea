//! The messages of the files in `proto/`.

#![allow(clippy::large_enum_variant)] // generated

tonic::include_proto!("tallygrid.node");
