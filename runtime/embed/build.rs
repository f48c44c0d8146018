//! Names the shared library, so that a program which links it by a path finds it by its search path.
//! On Linux it also hides llguidance's C functions, which a host may have from elsewhere.

fn main() {
    match std::env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libqwen_onnx.so,--exclude-libs,ALL"),
        Ok("macos") => println!("cargo::rustc-link-arg-cdylib=-Wl,-install_name,@rpath/libqwen_onnx.dylib"),
        _ => {}
    }
    println!("cargo::rerun-if-changed=build.rs");
}
