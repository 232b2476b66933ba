//! Indented lines of CUDA.

use std::fmt::{Display, Write};

#[derive(Default)]
pub(super) struct Writer {
    text: String,
    depth: usize,
}

impl Writer {
    /// Writes each line of `text` at the current depth.
    pub fn lines(&mut self, text: impl Display) {
        for line in text.to_string().lines() {
            let indent = if line.is_empty() { 0 } else { 2 * self.depth };
            writeln!(self.text, "{:indent$}{line}", "").expect("a string takes any text");
        }
    }

    pub fn blank(&mut self) {
        self.text.push('\n');
    }

    /// A constant at file level, or a static one inside a struct.
    pub fn constant(&mut self, of_type: &str, name: &str, value: impl Display) {
        let storage = if self.depth == 0 { "" } else { "static " };
        self.lines(format_args!("{storage}constexpr {of_type} {name} = {value};"));
    }

    pub fn function(&mut self, signature: impl Display, body: impl FnOnce(&mut Self)) {
        self.braces(signature, body, "}");
    }

    pub fn structure(&mut self, name: impl Display, body: impl FnOnce(&mut Self)) {
        self.braces(format_args!("struct {name}"), body, "};");
    }

    fn braces(&mut self, opening: impl Display, body: impl FnOnce(&mut Self), closing: &str) {
        self.lines(format_args!("{opening} {{"));
        self.depth += 1;
        body(self);
        self.depth -= 1;
        self.lines(closing);
    }

    pub fn finish(self) -> String {
        self.text
    }
}
