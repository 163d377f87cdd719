fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=format");
    println!("cargo::rerun-if-changed=../proto/contracts");
    let files = protox::compile(["log.proto", "state.proto"], ["format", "../proto/contracts"])?;
    let mut config = tonic_prost_build::Config::new();
    for contract in ["types", "fleet", "public", "regions"] {
        config.extern_path(format!(".mayfly.{contract}.v1"), format!("::mayfly_proto::{contract}"));
    }
    // Ordered maps make equal states encode to equal bytes.
    Ok(config.bytes(["."]).btree_map(["."]).compile_fds(files)?)
}
