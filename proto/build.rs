use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=tallygrid");
    println!("cargo::rerun-if-changed=grpc");
    let mut files =
        fs::read_dir("tallygrid/v1")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.push("grpc/health/v1/health.proto".into());
    files.sort();
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).include_imports(true).open_files(files)?;
    fs::write(Path::new(&env::var("OUT_DIR")?).join("descriptors.bin"), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .extern_path(".tallygrid.v1.CommitStreamRequest", "crate::EncodedBatches")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
