//! `emit` and `verify`.

use std::fs;

use crate::{Scratch, Test, tests};

pub const TESTS: &[Test] = tests![
    source_depends_only_on_the_meaning,
    ptx_and_cubins_need_no_gpu,
    an_earlier_runs_kernels_go_and_a_users_files_stay,
    a_removed_items_kernels_go_and_no_others,
    mistakes_are_named_and_nothing_is_written,
    verify_fails_without_a_gpu,
];
pub const GPU_TESTS: &[Test] = tests![verify_passes_every_item];

const FIRST: &str = "pub layer First { weights: MxFp4 as Bf16, epilogue: Relu2 }";
const SECOND: &str = "pub layer Second { weights: NvFp4 as Bf16, epilogue: SwiGlu, routing: TopK }";
const SHAPE: &str = "--shape 128,64,4,2";

fn source_depends_only_on_the_meaning(scratch: &Scratch) {
    let private = "layer Private { weights: MxFp4 as Bf16, epilogue: SwiGlu }";
    scratch.write("one.moe", [FIRST, private, SECOND].join("\n"));
    let respelled = "\u{feff}// A comment.\r\nformat Mine { scale: Ue8m0 per 32, element: E2m1 }\r\n\
                     pub layer First {\r\n\tepilogue: Relu2,\r\n\tweights: Mine as Bf16,\r\n}\r\n";
    scratch.write("two.moe", respelled);
    for name in ["one", "two"] {
        let options = format!("{SHAPE} --arch sm_90a --format cuda --out {name}/kernels");
        scratch.succeeds(&format!("NIBBLE_MOE_NVRTC=absent emit {name}.moe {options}"));
    }
    assert_eq!(scratch.list("one/kernels"), ["First", "Second"]);
    let [one, two] = ["one/kernels/First", "two/kernels/First"].map(|folder| {
        let read = |name| (fs::read_to_string(scratch.path(folder).join(&name)).unwrap(), name);
        scratch
            .list(folder)
            .into_iter()
            .filter(|name| name.contains(".cu"))
            .map(read)
            .collect::<Vec<_>>()
    });
    assert!(one == two);
    assert!(one.iter().any(|(text, name)| name.ends_with(".cu") && text.contains("`First`")));
}

fn ptx_and_cubins_need_no_gpu(scratch: &Scratch) {
    scratch.write("a.moe", FIRST);
    let [sources, ptx, cubins] =
        [("cuda", ".cu"), ("ptx", ".ptx"), ("cubin", ".cubin")].map(|(format, extension)| {
            let options = format!("{SHAPE} --arch sm_90a --format {format} --out {format}");
            scratch.succeeds(&format!("CUDA_VISIBLE_DEVICES= emit a.moe {options}"));
            let files = scratch.list(&format!("{format}/First"));
            files.iter().filter_map(|file| Some(file.strip_suffix(extension)?.into())).collect()
        });
    let kernels: Vec<String> = sources;
    assert!(kernels == ptx && kernels == cubins);
    let read = |path: String| fs::read(scratch.path(&path)).unwrap();
    let mut all_ptx = String::new();
    for kernel in kernels {
        assert!(read(format!("cubin/First/{kernel}.cubin")).starts_with(b"\x7fELF"));
        all_ptx += &String::from_utf8(read(format!("ptx/First/{kernel}.ptx"))).unwrap();
        assert!(all_ptx.contains(&format!(".entry {kernel}(")));
    }
    assert!(all_ptx.contains("wgmma.mma_async"));
}

fn mistakes_are_named_and_nothing_is_written(scratch: &Scratch) {
    scratch.write("a.moe", [SECOND, FIRST].join("\n"));
    scratch.write("typo.moe", FIRST.replace("Relu2", "Relu3"));
    scratch.write("private.moe", FIRST.replace("pub", ""));
    let cases: [(&str, &[&str]); 8] = [
        ("typo.moe --shape 128,64,4,2 --arch sm_90a", &["typo.moe:1:", "Relu3"]),
        ("private.moe --shape 128,64,4,2 --arch sm_90a", &["no `pub layer`"]),
        ("absent.moe --shape 128,64,4,2 --arch sm_90a", &["absent.moe"]),
        ("a.moe --shape 128,48,4,2 --arch sm_90a", &["`First`", "multiple of 32"]),
        ("a.moe --shape 128,64,4 --arch sm_90a", &["--shape", "four whole numbers"]),
        ("a.moe --shape 128,64,4,5 --arch sm_90a", &["`top_k` is 5"]),
        ("a.moe --shape 128,64,64,33 --arch sm_90a", &["`top_k` is 33", "1 to 32"]),
        ("a.moe --shape 128,64,4,2 --arch sm_50", &["sm_50", "sm_90a"]),
    ];
    for (arguments, parts) in cases {
        scratch.fails(&format!("emit {arguments} --format cuda --out kernels"), parts);
    }
    let line = format!("emit a.moe {SHAPE} --arch sm_90a --format cubin --out kernels");
    scratch.fails(&format!("NIBBLE_MOE_NVRTC=absent {line}"), &["NVRTC", "pip install"]);
    assert!(!scratch.path("kernels").exists());
}

fn verify_fails_without_a_gpu(scratch: &Scratch) {
    scratch.write("a.moe", FIRST);
    let line = format!("CUDA_VISIBLE_DEVICES= verify a.moe {SHAPE}");
    scratch.fails(&line, &["cannot compare the kernels", "no GPU"]);
}

fn verify_passes_every_item(scratch: &Scratch) {
    scratch.write("a.moe", [FIRST, SECOND].join("\n"));
    let said = scratch.succeeds(&format!("verify a.moe {SHAPE}"));
    assert!(said.contains("First at") && said.contains("Second at"), "{said}");
    assert_eq!(said.matches("passed").count(), 2, "{said}");
}

fn an_earlier_runs_kernels_go_and_a_users_files_stay(scratch: &Scratch) {
    let emit = |text: &str, options: &str| {
        scratch.write("a.moe", text);
        scratch.succeeds(&format!("emit a.moe {SHAPE} --arch sm_80 {options}"));
    };
    let small = "pub linear First { weights: MxFp4 as Bf16 }";
    emit(small, "--format cuda --out fresh");
    let mut expected = scratch.list("fresh/First");

    emit(FIRST, "--format cuda --ranks 2 --out used");
    let kernel = scratch.list("used/First").into_iter().find(|it| it.ends_with(".cu")).unwrap();
    let own = ["main.cu", "nibble_copy.cu", "nibble_notes.txt"];
    for name in own {
        fs::copy(scratch.path("used/First").join(&kernel), scratch.path("used/First").join(name))
            .unwrap();
    }
    emit(small, "--format cuda --out used");
    expected.extend(own.map(String::from));
    expected.sort();
    assert_eq!(scratch.list("used/First"), expected);

    let count =
        |extension| scratch.list("used/First").iter().filter(|it| it.ends_with(extension)).count();
    let sources = count(".cu");
    emit(small, "--format cubin --out used");
    assert_eq!((count(".cu"), count(".cubin")), (sources, sources - 2));
    emit(FIRST, "--format cuda --out used NIBBLE_MOE_NVRTC=absent");
    assert_eq!(count(".cubin"), 0);
}

fn a_removed_items_kernels_go_and_no_others(scratch: &Scratch) {
    let emit = |file: &str, items: &[&str], format: &str| {
        let item = |name| format!("pub linear {name} {{ weights: MxFp4 as Bf16 }}\n");
        scratch.write(file, String::from_iter(items.iter().map(item)));
        scratch.succeeds(&format!("emit {file} {SHAPE} --arch sm_80 --format {format} --out out"))
    };
    fs::create_dir(scratch.path("other")).unwrap();
    emit("other/a.moe", &["Foreign"], "cuda");
    emit("a.moe", &["Gone"], "cubin");
    emit("a.moe", &["Copied", "Gone", "Kept", "Noted"], "cuda");
    scratch.write("out/Noted/main.cu", "// A user's own.");
    fs::rename(scratch.path("out/Copied"), scratch.path("out/Backup")).unwrap();
    let others = || ["out/Backup", "out/Foreign"].map(|folder| scratch.list(folder));
    let before = others();

    let said = emit("./a.moe", &["Kept"], "cuda");
    assert!(said.contains("removed the kernels in out/Gone"), "{said}");
    assert_eq!(scratch.list("out"), ["Backup", "Foreign", "Kept", "Noted"]);
    assert_eq!(scratch.list("out/Noted"), ["main.cu"]);
    assert_eq!(others(), before);
}
