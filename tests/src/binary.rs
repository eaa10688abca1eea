//! Builds the `tallygrid` binary that tests run, so that it is never missing or stale.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

/// Names a binary to test in place of a fresh build.
const BINARY_VARIABLE: &str = "TALLYGRID_BINARY";

/// The binary that `TALLYGRID_BINARY` names, or else one built with these further arguments to `cargo build`.
pub fn binary(cargo_args: &[&str]) -> Result<PathBuf> {
    if let Some(path) = std::env::var_os(BINARY_VARIABLE) {
        return Ok(std::path::absolute(path)?);
    }
    let mut cargo = Command::new(env!("CARGO"));
    // With the whole workspace selected, libraries get the features that `cargo test --workspace` built them with.
    cargo.args(["build", "--workspace", "--bin", "tallygrid", "--quiet", "--message-format=json-render-diagnostics"]);
    cargo.args(cargo_args).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).stderr(Stdio::inherit());
    // Cargo set these for this program. Some build scripts watch them, and would run again.
    cargo.env_remove("OUT_DIR");
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    let built = cargo.output().context("cannot run cargo")?;
    ensure!(built.status.success(), "cargo could not build tallygrid");
    let messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<serde_json::Value>().flatten();
    messages
        .filter_map(|message| message["executable"].as_str().map(PathBuf::from))
        .last()
        .context("cargo built no binary")
}
