//! With no SONAME, a program would look for the library at the path that it was linked from.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libnibble_moe_c.so");
}
