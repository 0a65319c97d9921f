//! Links the image with no C runtime: it relocates and starts itself.

fn main() {
    for argument in ["-nostdlib", "-static-pie", "-Wl,-z,norelro"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
