//! The messages of `proto/stored.proto` and `proto/peer.proto`.

#![allow(clippy::large_enum_variant)] // generated

tonic::include_proto!("tallygrid.node");
