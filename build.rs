//! Generates and compiles the C++ half of the bridge.

fn main() {
    cxx_build::bridge("src/ffi/mod.rs").std("c++17").compile("tms_bridge");
    println!("cargo::rerun-if-changed=src/ffi/mod.rs");
    println!("cargo::rerun-if-changed=src/ffi/host.h");
}
