//! Generates the code for the `.proto` files, or takes it from the build that embeds the guest agent.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed=proto");
    println!("cargo::metadata=generated={}", out.display());
    generate(&out)
}

#[cfg(feature = "codegen")]
fn generate(out: &Path) -> Result<(), Box<dyn Error>> {
    use protox::prost::Message;

    let descriptors = protox::compile(["guest.proto", "host.proto", "volume.proto"], ["proto"])?;
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".airlock.guest.v1.Input.data")
        .bytes(".airlock.guest.v1.Output.data")
        .bytes(".airlock.volume.v1.Write.data")
        .bytes(".airlock.volume.v1.Reply.data")
        // The audit log stores these as lines of JSON.
        .type_attribute(
            ".airlock.host.v1.EgressEntry",
            "#[derive(serde::Serialize, serde::Deserialize)] #[serde(default)]",
        )
        .btree_map(".")
        .compile_fds(descriptors)?;
    Ok(())
}

/// The agent's own build would otherwise compile the protobuf compiler a second time.
#[cfg(not(feature = "codegen"))]
fn generate(out: &Path) -> Result<(), Box<dyn Error>> {
    let generated = env::var("AIRLOCK_GENERATED_CODE").map_err(|_| "turn on the feature `codegen`")?;
    for file in ["airlock.guest.v1.rs", "airlock.volume.v1.rs"] {
        fs::copy(Path::new(&generated).join(file), out.join(file))?;
    }
    Ok(())
}
