fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=contracts");
    let contracts = ["types.proto", "public.proto", "fleet.proto", "guest.proto", "regions.proto"];
    tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
        .compile_fds(protox::compile(contracts, ["contracts"])?)?;
    Ok(())
}
