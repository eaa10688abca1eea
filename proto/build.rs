use std::{env, error::Error, fs, path::Path};

use prost_build::{Config, Service, ServiceGenerator};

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
    Config::new()
        .service_generator(Box::new(UndecodedCommits))
        .bytes(["."])
        .btree_map(["."])
        .extern_path(".tallygrid.v1.CommitStreamRequest", "crate::EncodedBatches")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

/// tonic's clients and servers, except that a server is handed a `CommitRequest` as it came.
struct UndecodedCommits;

impl ServiceGenerator for UndecodedCommits {
    fn generate(&mut self, mut service: Service, code: &mut String) {
        tonic_prost_build::configure().build_server(false).service_generator().generate(service.clone(), code);
        for method in service.methods.iter_mut().filter(|method| method.input_type == "CommitRequest") {
            method.input_type = "crate::EncodedBatch".into();
        }
        tonic_prost_build::configure().build_client(false).service_generator().generate(service, code);
    }
}
