//! Names the shared library, so that a program which links it by a path finds it by its search path.

fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libqwen_onnx.so"),
        Ok("macos") => println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libqwen_onnx.dylib"),
        _ => {}
    }
    println!("cargo::rerun-if-changed=build.rs");
}
