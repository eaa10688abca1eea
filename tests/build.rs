//! Describes the services that only nodes call, for the test that walks every method.

use std::{env, error::Error, fs, io, path::Path};

const FOLDER: &str = "../grid-node/proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let files = fs::read_dir(FOLDER)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let mut compiler = protox::Compiler::new([FOLDER, "../proto"])?;
    compiler.open_files(files)?;
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("node.bin"), compiler.encode_file_descriptor_set())?)
}
