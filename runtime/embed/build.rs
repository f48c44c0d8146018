//! Names the shared library, so that a program which links it by a path finds it by its search path.
//! On Linux it also hides llguidance's C functions, which a host may have from elsewhere.

use std::env::var;

fn main() {
    let link = |arguments: &str| println!("cargo::rustc-link-arg-cdylib=-Wl,{arguments}");
    match var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => {
            link("-soname,libqwen_onnx.so");
            if var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zigcc")) {
                // zig has no --exclude-libs, and takes this script in place of the compiler's own.
                link(&format!("--version-script={}/exports.map", env!("CARGO_MANIFEST_DIR")));
            } else {
                link("--exclude-libs,ALL");
            }
        }
        Ok("macos") => link("-install_name,@rpath/libqwen_onnx.dylib"),
        _ => {}
    }
}
