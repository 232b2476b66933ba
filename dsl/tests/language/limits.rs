//! Input at a limit works, input past it is refused, and no input panics.

use std::thread;

use nibble_moe_dsl::parse;
use proc_macro2::TokenStream;

use crate::{error, headlines, layer, manual};

fn with_body(body: &str) -> String {
    format!("epilogue E(x) {{ {body} }} pub layer L {{ weights: NvFp4 as Bf16, epilogue: E }}")
}

#[test]
fn deep_or_long_expressions_are_refused() {
    let (nest, chain) =
        ("brackets nest more than 32 deep", "this expression chains more than 128 operations");
    for (body, message) in [
        (format!("{}x{}", "(".repeat(400_000), ")".repeat(400_000)), nest),
        (format!("{}x{}", "abs(".repeat(32), ")".repeat(32)), nest),
        (format!("x{}", "+x".repeat(129)), chain),
        (format!("x{}", "*x".repeat(30_000)), chain),
        (format!("{}x", "-".repeat(60_000)), chain),
        (format!("{}x", "if ".repeat(60_000)), chain),
        (format!("{}{{ x }}", "if x > 0 { x } else ".repeat(5000)), chain),
        (
            format!("{}x", "let x = x * x;".repeat(400)),
            "this body has more than 1024 operations and operands",
        ),
        ("x ".repeat(70_000), "the declarations have more than 65536 tokens"),
        ("9".repeat(500_000), "this is longer than 128 bytes"),
    ] {
        assert_eq!(headlines(&with_body(&body)), [message]);
    }
    assert_eq!(headlines(&"(".repeat(1 << 20)), ["this `(` is never closed"]);
}

#[test]
fn the_deepest_expressions_fit_a_small_stack() {
    let work = || {
        for body in [
            format!("x{}", "+x".repeat(128)),
            format!("{}x", "-".repeat(128)),
            format!("{}x{}", "abs(".repeat(31), ")".repeat(31)),
        ] {
            let definition = layer(&with_body(&body));
            assert_eq!(definition.clone(), definition);
        }
    };
    thread::Builder::new().stack_size(256 << 10).spawn(work).unwrap().join().unwrap();
}

#[test]
fn reusing_a_name_does_not_copy_its_expression() {
    let body = format!(
        "let c = x > 0; {} if c {{ x }} else {{ 0 }}",
        "let x = x * x; let c = c && c;".repeat(100)
    );
    let function = layer(&with_body(&body)).epilogue().function.clone();
    assert!(format!("{function:?}").len() < 50_000);
}

#[test]
fn counts_are_bounded() {
    let each = |count: usize, item: fn(usize) -> String| (1..=count).map(item).collect::<String>();
    let items = |count| each(count, |at| format!("tiling T{at} [] "));
    let tiles =
        |count| format!("tiling T [{}]", each(count, |at| format!("Tile {{ batch: {at} }},")));
    let parameters =
        |count| format!("epilogue E(x; {}) {{ x }}", each(count, |at| format!("p{at},")));
    for (within, past, message) in [
        (items(1024), items(1025), "there are more than 1024 items"),
        (tiles(256), tiles(257), "a tiling has at most 256 tiles"),
        (parameters(16), parameters(17), "an epilogue has at most 16 parameters"),
        (
            " ".repeat(1 << 20),
            " ".repeat((1 << 20) + 1),
            "cannot read the declarations: the text is over the limit of 1048576 bytes",
        ),
    ] {
        parse(&within).unwrap();
        assert_eq!(headlines(&past), [message]);
    }
}

#[test]
fn a_flood_of_mistakes_is_cut_short() {
    let flood = error(&format!("layer L {{ {} }}", "nothing: 1, ".repeat(1000)));
    assert!(flood.ends_with("970 more mistakes in <string> are not shown"));
    assert!(flood.len() < 30_000, "long lines are trimmed");
}

#[test]
fn parsing_leaves_the_callers_source_map_alone() {
    let lex = || "mine".parse::<TokenStream>().unwrap().into_iter().next().unwrap().span();
    let (before, text) = (lex(), "// é\nformat F { element: Int9, scale: Bf16 per 32 }");
    for _ in 0..100 {
        assert!(error(text).contains("<string>:2:21"));
    }
    assert_eq!(before.source_text().as_deref(), Some("mine"));
    assert_eq!([before.file(), lex().file()], ["<parsed string 1>", "<parsed string 2>"]);
}

#[test]
fn damaged_declarations_give_a_result_or_a_located_error() {
    let examples = manual::blocks("moe");
    let words: Vec<Vec<&str>> = examples
        .iter()
        .map(|text| text.split_inclusive(|c: char| !c.is_alphanumeric()).collect())
        .collect();
    let mut spare = words.concat();
    spare.extend([
        "é", "'", "\"", "#", "$", "r#fn ", "1e99 ", "0x", "'a ", "b'x' ", "()", "[]", "{}", "use ",
    ]);
    let mut state = 1u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % bound
    };
    for _ in 0..2000 {
        let mut text = words[below(words.len())].clone();
        for _ in 0..=below(3) {
            let at = below(text.len());
            match below(3) {
                0 => _ = text.remove(at),
                1 => text[at] = spare[below(spare.len())],
                _ => text.insert(at, spare[below(spare.len())]),
            }
        }
        let text = text.concat();
        match parse(&text) {
            Err(error) => assert!(error.to_string().contains("--> <string>:"), "{text}"),
            Ok(all) => {
                let public = text.lines().filter(|line| line.starts_with("pub layer "));
                assert!(all.layers().len() >= public.count(), "a layer is lost from {text}");
            }
        }
    }
}
