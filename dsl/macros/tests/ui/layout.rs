include!("../../../../src/moe.rs");

moe! {
    layout Swapped(col, row, cols) { row * cols + col }
    layout Shifted(row, col, cols) { (row << 2) + col / 0 }
}

fn main() {}
