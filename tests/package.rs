//! Installs the CMake package, moves it, and builds and runs a project against it.
//!
//! It needs torch: LibTorch in `TMS_TORCH_ROOT`, or a wheel that `python3` can import.

mod project;

use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().into()
}

fn torch_root() -> String {
    env::var("TMS_TORCH_ROOT").unwrap_or_else(|_| {
        output_of(Command::new("python3").args(["-c", "import torch; print(torch.__path__[0])"]))
    })
}

/// Returns what the consumer's two programs print.
fn install_and_consume(cuda: &str) -> [String; 2] {
    let torch = torch_root();
    let name = format!("package-{:x}", xxhash_rust::xxh3::xxh3_64(torch.as_bytes()));
    let mut tms = project::configure(".", &name);
    let installed = tms.define("TMS_TORCH_ROOT", &torch).define("TMS_CUDA", cuda).build();

    let moved = installed.join("moved");
    fs::remove_dir_all(&moved).ok();
    fs::create_dir(&moved).unwrap();
    for folder in ["include", "lib"] {
        fs::rename(installed.join(folder), moved.join(folder)).unwrap();
    }

    let mut consumer = project::configure("tests/consumer", &format!("{name}-{cuda}-consumer"));
    consumer.define("CMAKE_PREFIX_PATH", format!("{};{torch}", moved.display()));
    let built = consumer.build_target("all").build().join("build");
    let run = |program: &str| {
        let mut command = Command::new(Path::new(&built).join(program));
        if cuda == "OFF" {
            command.env("CUDA_VISIBLE_DEVICES", "");
        }
        output_of(&mut command)
    };
    ["api", "script"].map(run)
}

/// The second build has little to compile, because it has the folder of the first.
#[test]
fn a_cxx_host_uses_the_package_with_and_without_cuda() {
    let [api, script] = install_and_consume("ON");
    assert!(api.starts_with("cpu works") && script.starts_with("the ops ran in order"));
    assert_eq!(install_and_consume("OFF"), ["cpu works", "the ops ran in order on cpu"]);
}
