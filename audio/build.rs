//! Compiles libopus with the C compiler alone.
//!
//! `opusic-sys` carries libopus's source and bindings, but its own build needs CMake, which
//! nothing else here does. With that build off, it links whichever `libopus` this one provides.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// A package that depends on `opusic-sys` just as this one does.
const LOCATOR: &str = r#"
[package]
name = "locator"
edition = "2024"

[lib]
path = "lib.rs"

[dependencies]
opusic-sys = { version = "=0.7.7", default-features = false }

[workspace]
"#;

/// The makefiles and variables in which libopus lists the files of its floating-point build.
const SOURCE_LISTS: [(&str, &str); 5] = [
    ("opus_sources.mk", "OPUS_SOURCES"),
    ("opus_sources.mk", "OPUS_SOURCES_FLOAT"),
    ("celt_sources.mk", "CELT_SOURCES"),
    ("silk_sources.mk", "SILK_SOURCES"),
    ("silk_sources.mk", "SILK_SOURCES_FLOAT"),
];

/// One of libopus's files gives way to a faster one with the same results.
const THEIR_UPSAMPLER: &str = "silk/resampler_private_IIR_FIR.c";
const OUR_UPSAMPLER: &str = "src/formats/codec/silk_upsampler.c";

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-changed={OUR_UPSAMPLER}");
    let root = source_folder().map_err(|cause| format!("can't find libopus's source: {cause}"))?;
    let mut build = cc::Build::new();
    for (makefile, variable) in SOURCE_LISTS {
        let text = fs::read_to_string(root.join(makefile))?.replace("\\\n", " ");
        let list = text.lines().find_map(|line| line.strip_prefix(variable)?.strip_prefix(" ="));
        let list = list.ok_or_else(|| format!("{makefile} has no {variable}"))?;
        let files = list.split_whitespace().filter(|file| *file != THEIR_UPSAMPLER);
        build.files(files.map(|file| root.join(file)));
    }
    build.file(OUR_UPSAMPLER);
    // The last of these only silences a warning that a debug build is not optimised.
    for name in ["OPUS_BUILD", "VAR_ARRAYS", "HAVE_LRINT", "HAVE_LRINTF", "OPUS_WILL_BE_SLOW"] {
        build.define(name, None);
    }
    build
        .includes(["include", "celt", "silk", "silk/float"].map(|folder| root.join(folder)))
        .flag_if_supported("-fvisibility=hidden")
        .flag_if_supported("-fno-math-errno")
        .warnings(false)
        .try_compile("opus")?;
    Ok(())
}

/// Asks Cargo where it has unpacked `opusic-sys`. The question is about a package with no other
/// dependency, since one about this workspace would download crates that the build doesn't need.
fn source_folder() -> Result<PathBuf> {
    let locator = Path::new(&env::var("OUT_DIR")?).join("locator");
    fs::create_dir_all(&locator)?;
    fs::write(locator.join("Cargo.toml"), LOCATOR)?;
    // With the workspace's lock file, the release is found even if it has since been yanked.
    if let Ok(lock) = fs::read("../Cargo.lock") {
        fs::write(locator.join("Cargo.lock"), lock)?;
    }
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--offline", "--format-version=1", "--manifest-path"])
        .arg(locator.join("Cargo.toml"))
        .output()?;
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into());
    }
    let metadata: serde_json::Value = serde_json::from_slice(&output.stdout)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == "opusic-sys");
    let manifest = package.and_then(|package| package["manifest_path"].as_str());
    Ok(Path::new(manifest.ok_or("Cargo lists no opusic-sys")?).with_file_name("opus"))
}
