//! Random formats, layouts and storage.

use fastrand::Rng;

use super::{lcm, one_in, pick};

/// How one matrix is stored.
pub struct Matrix {
    format: String,
    scales: String,
    storage: String,
    rotation: String,
    /// What its numbers of rows and columns must be multiples of.
    pub rows: usize,
    pub columns: usize,
    pub fixes_gate_and_up: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Scales {
    None,
    Columns(usize),
    Row,
    Tiles,
}

impl Matrix {
    /// Adds the items that it needs, under this name.
    pub fn draw(rng: &mut Rng, name: &str, items: &mut Vec<String>) -> Self {
        let (element, bits) = element(rng);
        let block = Scales::Columns(pick(rng, &[16, 16, 32, 32, 48, 64, 80, 128, 160, 256]));
        let mut scales = pick(rng, &[block, block, block, block, Scales::Row, Scales::Tiles]);
        if bits == 16 || (!element.starts_with("Uint") && one_in(rng, 8)) {
            scales = Scales::None;
        }
        items.push(format!("format {name} {{ {} }}", format_fields(rng, &element, scales)));

        let fixes_gate_and_up = scales != Scales::Tiles && one_in(rng, 4);
        let (shuffle_rows, block_bytes) = if fixes_gate_and_up || one_in(rng, 6) {
            let run = pick(rng, &[Some(32), Some(32), Some(16), None]);
            let block = pick(rng, &[Some(128), Some(128), Some(32), Some(96), None]);
            let block = block.filter(|bytes: &usize| bytes.is_multiple_of(2 * bits));
            (run.filter(|_| scales != Scales::Tiles), block)
        } else {
            (None, None)
        };
        let [run, block] = [shuffle_rows, block_bytes]
            .map(|size| size.map_or("None".into(), |size: usize| size.to_string()));
        let base = if fixes_gate_and_up { "TrtLlmGen" } else { "RowMajor" };
        let storage = match (fixes_gate_and_up, shuffle_rows, block_bytes) {
            (true, Some(32), Some(128)) | (false, None, None) => base.into(),
            _ => format!("{base} {{ shuffle_rows: {run}, block_bytes: {block} }}"),
        };

        let layout = match scales {
            Scales::None => "Linear",
            _ if fixes_gate_and_up => "Swizzled128x4",
            _ if one_in(rng, 3) => {
                items.push(format!("layout {name}(row, col, cols, rows) {}", layout(rng)));
                name
            }
            _ => pick(rng, &["Linear", "Linear", "Swizzled8x4", "Swizzled128x4"]),
        };
        let per_scale = if let Scales::Columns(block) = scales { block } else { 16 };
        let run = one_in(rng, 6).then(|| pick(rng, &[16, 32, 32, 64, 128, 256]));
        Self {
            rotation: run.map_or("None".into(), |size| format!("Hadamard {{ size: {size} }}")),
            format: name.into(),
            scales: layout.into(),
            storage,
            rows: shuffle_rows.unwrap_or(1),
            columns: lcm(
                lcm(per_scale, run.unwrap_or(1)),
                block_bytes.map_or(1, |bytes| bytes * 8 / bits),
            ),
            fixes_gate_and_up,
        }
    }

    /// `cast` follows the format.
    pub fn fields(&self, cast: &str) -> String {
        let Self { format, scales, storage, rotation, .. } = self;
        format!(
            "weights: {format}{cast}, scales: {scales}, storage: {storage}, rotation: {rotation}"
        )
    }
}

/// With its bits.
fn element(rng: &mut Rng) -> (String, usize) {
    let nibbles = ["Int4", "Int4Offset8", "Uint4", "Uint4", "E2m1", "Table"].map(|name| (name, 4));
    let wider = [("Int8", 8), ("E4m3", 8), ("E5m2", 8), ("Bf16", 16), ("F16", 16)];
    let others = ["Int", "Uint"].map(|kind| (kind, pick(rng, &[2, 3, 3, 5, 6, 7, 8])));
    let floats = [("E2m3", 6), ("E3m2", 6), ("Table", pick(rng, &[2, 3]))];
    match pick(rng, &[&nibbles[..], &wider, &others, &others, &floats].concat()) {
        ("Table", bits) => {
            let values = (0..1 << bits).map(|_| f64::from(rng.i32(-20_000..=20_000)) / 1e4);
            (format!("Table{:?}", Vec::from_iter(values)), bits)
        }
        (kind @ ("Int" | "Uint"), bits) => (format!("{kind}{bits}"), bits),
        (name, bits) => (name.into(), bits),
    }
}

fn format_fields(rng: &mut Rng, element: &str, scales: Scales) -> String {
    let of_type = pick(rng, &["Bf16", "F16", "F32", "E4m3", "Ue8m0"]);
    let scale = match scales {
        Scales::None => "None".into(),
        Scales::Columns(block) => format!("{of_type} per {block}"),
        Scales::Row => format!("{of_type} per Row"),
        Scales::Tiles => {
            format!("{of_type} per {:?}", pick(rng, &[[128, 128], [128, 128], [16, 48], [80, 32]]))
        }
    };
    // Without one of their own, or a global scale, wide elements would overflow F16.
    let unscaled = scales == Scales::None && !element.ends_with("f16") && element != "F16";
    let globals = ["Multiplier", "Divisor", "None", "None"];
    let global = pick(rng, if unscaled { &globals[..2] } else { &globals });
    let is_unsigned = element.starts_with("Uint");
    let may_reorder = matches!(scales, Scales::Columns(_)) && !(is_unsigned && of_type == "F32");
    let more = if may_reorder && one_in(rng, 4) {
        ", act_order: true".into()
    } else if is_unsigned && one_in(rng, 3) {
        format!(", offset: {}", pick(rng, &["Bf16", "F16", "F32"]))
    } else {
        String::new()
    };
    format!("element: {element}, scale: {scale}, global: {global}{more}")
}

/// Tiles of scales, where both the tiles and their contents go by rows or by columns.
fn layout(rng: &mut Rng) -> String {
    let (r, c) = (pick(rng, &[1, 2, 3, 8, 32]), pick(rng, &[1, 2, 4, 8]));
    let tile = match rng.bool() {
        true => format!("row / {r} * (cols / {c}) + col / {c}"),
        false => format!("col / {c} * (rows / {r}) + row / {r}"),
    };
    let within = match rng.u8(..4) {
        0 => format!("row % {r} * {c} + col % {c}"),
        1 => format!("row % {r} * {c} + (col ^ row) % {c}"),
        2 => format!("({r} - 1 - row % {r}) * {c} + col % {c}"),
        _ => format!("col % {c} * {r} + row % {r}"),
    };
    format!("pad [{r}, {c}] {{ ({tile}) * {} + {within} }}", r * c)
}
