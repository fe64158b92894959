//! Compiles the `.proto` files without a system `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sidegate");
    let files = protox::compile(
        ["admin", "cache", "stream"].map(|name| format!("sidegate/v1/{name}.proto")),
        ["."],
    )?;
    fs::write(PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"), files.encode_to_vec())?;
    tonic_prost_build::configure()
        .bytes(".sidegate.v1.Entries.targets")
        .message_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default, deny_unknown_fields)]")
        .enum_attribute(".", "#[derive(serde::Serialize, serde::Deserialize)]")
        .field_attribute(".sidegate.v1.Entries.targets", "#[serde(skip)]")
        .compile_fds(files)?;
    Ok(())
}
