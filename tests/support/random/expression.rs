//! Random epilogues and scores, which stay finite even in F16.

use fastrand::Rng;

use super::pick;

/// About the most that an input is.
const INPUT: f32 = 8.0;
/// Any part that could be larger is clamped.
const LARGEST: f32 = 16.0;

/// An epilogue with the parameters `p` and `q`. Whatever is drawn, its result follows each input.
pub fn epilogue(rng: &mut Rng, name: &str, gated: bool) -> String {
    let values: &[_] = if gated { &["gate", "up"] } else { &["up"] };
    let mut names = [values, values, &["p", "q"]].concat();
    let a = Drawer { rng, names: &names }.value(3).0;
    names.push("a");
    let b = Drawer { rng, names: &names }.value(3).0;
    let result = if gated { "(gate + a / 4) * (up - b / 8)" } else { "up + a / 4 - b / 8" };
    let values = values.join(", ");
    format!(
        "epilogue {name}({values}; p = 1.5, q = -0.5) {{\n    \
         let a = {a};\n    let b = {b};\n    {result}\n}}"
    )
}

/// A positive score, so that it can be normalised.
pub fn score(rng: &mut Rng) -> String {
    let positive = pick(rng, &["sigmoid", "softplus"]);
    format!("|logit| {positive}(logit + {} / 8)", Drawer { rng, names: &["logit"] }.value(2).0)
}

struct Drawer<'a> {
    rng: &'a mut Rng,
    names: &'a [&'a str],
}

impl Drawer<'_> {
    /// An operand, with a bound on its size.
    fn value(&mut self, depth: u32) -> (String, f32) {
        let (text, bound) = match self.rng.u8(..8) {
            _ if depth == 0 => self.leaf(),
            0..=2 => self.unary(depth - 1),
            3..=6 => self.binary(depth - 1),
            _ => {
                let test = self.condition(depth - 1);
                let ((x, a), (y, b)) = (self.value(depth - 1), self.value(depth - 1));
                (format!("(if {test} {{ {x} }} else {{ {y} }})"), a.max(b))
            }
        };
        if bound > LARGEST { (format!("clamp({text}, -3, 5)"), 5.0) } else { (text, bound) }
    }

    fn leaf(&mut self) -> (String, f32) {
        if self.rng.u8(..4) == 0 {
            let constant: f32 = pick(self.rng, &[0.5, 1.0, -1.25, 2.0, 0.044715, 3.0]);
            (format!("{constant:?}"), constant.abs())
        } else {
            (pick(self.rng, self.names).into(), INPUT)
        }
    }

    fn unary(&mut self, depth: u32) -> (String, f32) {
        let (x, bound) = self.value(depth);
        match self.rng.u8(..9) {
            0 => (format!("(-{x})"), bound),
            1 => (format!("abs({x})"), bound),
            2 => (format!("exp(min({x}, 1.5))"), 4.5),
            3 => (format!("log(1 + abs({x}))"), bound),
            4 => (format!("sqrt(0.25 + abs({x}))"), bound + 1.0),
            5 => (format!("softplus({x})"), bound + 1.0),
            _ => (format!("{}({x})", pick(self.rng, &["tanh", "erf", "sigmoid"])), 1.0),
        }
    }

    fn binary(&mut self, depth: u32) -> (String, f32) {
        let ((x, a), (y, b)) = (self.value(depth), self.value(depth));
        match self.rng.u8(..6) {
            0 => (format!("({x} + {y})"), a + b),
            1 => (format!("({x} - {y})"), a + b),
            2 => (format!("({x} * {y})"), a * b),
            3 => (format!("({x} / (1 + abs({y})))"), a),
            _ => (format!("{}({x}, {y})", pick(self.rng, &["min", "max"])), a.max(b)),
        }
    }

    fn condition(&mut self, depth: u32) -> String {
        match self.rng.u8(..5) {
            0 if depth > 0 => format!("!({})", self.condition(depth - 1)),
            1 | 2 if depth > 0 => {
                let (left, right) = (self.condition(depth - 1), self.condition(depth - 1));
                format!("({left} {} {right})", pick(self.rng, &["&&", "||"]))
            }
            // Against a constant, since a tie of two inexact values would leave the bound wide.
            _ => {
                let comparison = pick(self.rng, &["<", "<=", ">", ">=", "==", "!="]);
                let threshold = pick(self.rng, &[0.3, -0.4, 0.9]);
                format!("{} {comparison} {threshold}", self.value(depth.min(1)).0)
            }
        }
    }
}
