//! Scalar FP32 expressions, for epilogues and router scores.

use std::collections::BTreeSet;

use crate::words;

/// A pure function.
#[derive(Debug, Clone, PartialEq)]
pub struct Function {
    /// Each may use the inputs and the bindings before it.
    pub bindings: Vec<Binding>,
    pub result: Expr,
}

impl Function {
    /// A distinct name for each binding: its own, or that with a number where an earlier binding
    /// has it or it `is_taken`.
    pub fn binding_names(&self, is_taken: impl Fn(&str) -> bool) -> Vec<String> {
        let mut names = BTreeSet::new();
        let name = |binding: &Binding| {
            let name = free_name(&binding.name, |name| names.contains(name) || is_taken(name));
            names.insert(name.clone());
            name
        };
        self.bindings.iter().map(name).collect()
    }
}

/// The first of `name`, `name_2`, `name_3` and so on that is free.
pub(crate) fn free_name(name: &str, is_taken: impl Fn(&str) -> bool) -> String {
    // A long name is cut, so that the number does not take it past the parser's limit.
    let numbered = (2..).map(|number| format!("{name:.64}_{number}"));
    let mut names = [name.to_owned()].into_iter().chain(numbered);
    names.find(|name| !is_taken(name)).expect("the numbers do not end")
}

/// A `let`. Its name changes nothing that is computed.
#[derive(Debug, Clone, derive_more::PartialEq)]
pub struct Binding {
    /// As the user wrote it: ASCII letters, digits and `_`. Several may have the same.
    #[partial_eq(skip)]
    pub name: String,
    /// A condition is 1 or 0.
    pub value: Expr,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Expr {
    /// Never NaN.
    Constant(f32),
    /// An input of the function, by position.
    Input(usize),
    /// One of [`Function::bindings`], by position.
    Binding(usize),
    Unary(UnaryOp, Box<Expr>),
    Binary(BinaryOp, Box<Expr>, Box<Expr>),
    /// The first value if the condition holds, else the second.
    Select(Box<Condition>, Box<Expr>, Box<Expr>),
}

words! {
    pub enum UnaryOp {
        Neg = "-",
        Abs = "abs",
        Exp = "exp",
        Log = "log",
        Sqrt = "sqrt",
        Tanh = "tanh",
        Erf = "erf",
        Sigmoid = "sigmoid",
        Softplus = "softplus",
    }
}

words! {
    /// Operations on two values. `Min` and `Max` give NaN if either value is NaN.
    pub enum BinaryOp {
        Add = "+",
        Sub = "-",
        Mul = "*",
        Div = "/",
        Min = "min",
        Max = "max",
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Condition {
    Compare(Comparison, Expr, Expr),
    Not(Box<Condition>),
    And(Box<Condition>, Box<Condition>),
    Or(Box<Condition>, Box<Condition>),
}

words! {
    /// IEEE comparisons.
    pub enum Comparison {
        Less = "<",
        LessOrEqual = "<=",
        Greater = ">",
        GreaterOrEqual = ">=",
        Equal = "==",
        NotEqual = "!=",
    }
}
