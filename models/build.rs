//! Links libtorch so that the binary finds it, and its CUDA half too where it has one.

use std::env;
use std::path::PathBuf;

fn main() {
    let library = env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys says where libtorch is");
    let library = PathBuf::from(library);
    let (torch, packages) = (library.join(".."), library.join("../.."));
    let cuda = packages.join("nvidia/cu13");
    let link = |argument: &str| println!("cargo::rustc-link-arg={argument}");
    link(&format!("-Wl,-rpath,{}", library.display()));

    println!("cargo::rustc-check-cfg=cfg(with_cuda)");
    let mut shim = cc::Build::new();
    shim.cpp(true).std("c++17").opt_level(1).warnings(false).file("src/backend/shim.cpp");
    if library.join("libtorch_cuda.so").exists() && cuda.exists() {
        shim.define("WITH_CUDA", None).include(torch.join("include"));
        shim.include(cuda.join("include")).include(packages.join("triton/backends/nvidia/include"));
        println!("cargo::rustc-cfg=with_cuda");
        let libraries = cuda.join("lib");
        link(&format!("-L{}", libraries.display()));
        // The old kind of search path also serves what NVRTC opens at run time.
        link(&format!("-Wl,--disable-new-dtags,-rpath,{}", libraries.display()));
        // Nothing calls into libtorch_cuda by name, so the linker would drop it.
        link("-Wl,--no-as-needed,--allow-shlib-undefined");
        ["torch_cuda", "c10_cuda", ":libcudart.so.13", ":libnvrtc.so.13"]
            .iter()
            .for_each(|name| link(&format!("-l{name}")));
    }
    shim.compile("shim");
    println!("cargo::rerun-if-changed=src/backend/shim.cpp");
}
