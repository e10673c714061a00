//! Each of the core's layers imports only from the layers below it.

use std::fs;
use std::path::{Path, PathBuf};

fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let all = paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] });
    all.filter(|path| path.extension().is_some_and(|name| name == "rs")).collect()
}

/// The layers from the bottom, which is the order in which `lib.rs` declares them.
fn layers(src: &Path) -> Vec<String> {
    let declared =
        |line: &str| Some(line.trim_start_matches("pub ").strip_prefix("mod ")?.replace(';', ""));
    fs::read_to_string(src.join("lib.rs")).unwrap().lines().filter_map(declared).collect()
}

#[test]
fn no_layer_imports_from_above() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let layers = layers(&src);
    assert_eq!((&*layers[0], &*layers[layers.len() - 1]), ("base", "ffi"));
    for (level, layer) in layers.iter().enumerate() {
        for path in sources(&src.join(layer)) {
            let (text, depth) = (
                fs::read_to_string(&path).unwrap(),
                path.strip_prefix(&src).unwrap().iter().count(),
            );
            let root = "super::".repeat(depth - usize::from(path.ends_with("mod.rs")));
            for line in text.lines().filter(|line| !line.trim_start().starts_with("//")) {
                // A name that the crate's root exports again would hide the layer that it comes from.
                let is_allowed = |rest: &str| {
                    let module = rest.split([':', ';', ')']).next();
                    layers[..=level].iter().any(|text| module == Some(text))
                };
                let is_test_import = line.trim() == "use super::*;";
                let is_sound = line.split("crate::").skip(1).all(is_allowed)
                    && (is_test_import || !line.contains(&root));
                assert!(is_sound, "{} reaches above its layer: {line}", path.display());
            }
        }
    }
}

#[test]
fn the_manual_lists_the_layers_in_order() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let manual = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let listed = manual.lines().filter_map(|line| line.strip_prefix("| [`")?.split('`').next());
    assert_eq!(listed.collect::<Vec<_>>(), layers(&root.join("src")));
}
