//! Names the shared library, so that a program which links it by a path finds it by its search path.
//! On Linux, and with zig on Windows, it also hides all but the interface: a host may have llguidance from elsewhere.

use std::env::var;

fn main() {
    let link = |arguments: &str| println!("cargo::rustc-link-arg-cdylib=-Wl,{arguments}");
    let with_zig = var("RUSTC_LINKER").is_ok_and(|linker| linker.contains("zigcc"));
    let folder = env!("CARGO_MANIFEST_DIR");
    match var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => {
            link("-soname,libqwen_onnx.so");
            if with_zig {
                // zig has no --exclude-libs, and takes this script in place of the compiler's own.
                link(&format!("--version-script={folder}/exports.map"));
            } else {
                link("--exclude-libs,ALL");
            }
        }
        Ok("macos") => link("-install_name,@rpath/libqwen_onnx.dylib"),
        Ok("windows") if with_zig => println!("cargo::rustc-link-arg-cdylib={folder}/exports.def"),
        _ => {}
    }
}
