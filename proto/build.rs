use std::{error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tallygrid");
    let mut files =
        fs::read_dir("tallygrid/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .extern_path(".tallygrid.v1.CommitStreamRequest", "crate::EncodedBatches")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
