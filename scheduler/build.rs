fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=format");
    println!("cargo::rerun-if-changed=../proto/contracts");
    let mut files =
        protox::compile(["log.proto", "state.proto"], ["format", "../proto/contracts"])?;
    let mut config = tonic_prost_build::Config::new();
    for contract in ["types", "fleet", "public", "regions"] {
        config.extern_path(format!(".mayfly.{contract}.v1"), format!("::mayfly_proto::{contract}"));
    }
    // A `Single` is over a kilobyte, and would be moved many times. prost boxes no map's values, so
    // those get a type of their own.
    config.boxed(".mayfly.format.v1.Submit.single").extern_path(".boxed.Single", "Box<Single>");
    let messages = files.file.iter_mut().flat_map(|file| &mut file.message_type);
    let map_entries = messages.flat_map(|message| &mut message.nested_type);
    for field in map_entries.flat_map(|entry| &mut entry.field) {
        if field.type_name() == ".mayfly.format.v1.Single" {
            field.type_name = Some(".boxed.Single".into());
        }
    }
    // Ordered maps make equal states encode to equal bytes.
    Ok(config.bytes(["."]).btree_map(["."]).compile_fds(files)?)
}
