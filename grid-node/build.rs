fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = protox::compile(["catalog.proto", "stored.proto", "peer.proto"], ["proto", "../proto"])?;
    tonic_prost_build::configure()
        .bytes(".")
        .btree_map(".")
        .extern_path(".tallygrid.v1", "::tallygrid_proto::v1")
        .compile_fds(files)?;
    Ok(())
}
