//! Builds the guest agent, which the `mayfly` binary carries inside it.
//!
//! The agent is linked statically so that it runs on any template. Cargo can't give one package
//! flags of its own, so this calls Cargo again.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for input in ["guest", "proto", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed=../{input}");
    }
    let target = env::var("TARGET")?;
    // OUT_DIR is TARGET_DIR/PROFILE/build/PACKAGE/out. Every profile shares one build of the agent.
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let target_dir = out_dir.ancestors().nth(4).ok_or("unexpected OUT_DIR")?.join("guest");
    let status = Command::new(env::var("CARGO")?)
        .args([
            "build",
            "--locked",
            "--package=mayfly-guest",
            "--profile=agent",
            "--target",
            &target,
        ])
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CARGO_INCREMENTAL")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build".into());
    }
    let agent = target_dir.join(target).join("agent/mayfly-guest");
    println!("cargo::rustc-env=MAYFLY_AGENT={}", agent.display());
    Ok(())
}
