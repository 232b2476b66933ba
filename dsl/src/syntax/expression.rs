//! Expressions with Rust's precedence, for epilogues, scores and layouts.

use super::{Cursor, Token, TokenKind};
use crate::{
    limits,
    report::{Parsed, Reported, Span},
};

/// Loosest first. It has operators that mean nothing here, so that an error can name them.
const PRECEDENCE: &[&[&str]] = &[
    &["||"],
    &["&&"],
    &["<", "<=", ">", ">=", "==", "!="],
    &["|"],
    &["^"],
    &["&"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];

pub struct Node<'a> {
    pub kind: NodeKind<'a>,
    pub span: Span,
    /// Operations on the longest path down. Bounding it bounds all recursion over the tree.
    depth: usize,
}

pub enum NodeKind<'a> {
    /// Its one token, to be read as the kind of number that is wanted.
    Number(Cursor<'a>),
    Name(&'a Token),
    Call(&'a Token, Vec<Node<'a>>),
    Unary(&'a Token, Box<Node<'a>>),
    Binary(&'a Token, Box<[Node<'a>; 2]>),
    If(Box<[Node<'a>; 3]>),
    /// At least one `let`, and the result.
    Block(Vec<(&'a Token, Node<'a>)>, Box<Node<'a>>),
}

/// Reads one expression.
pub fn expression<'a>(cursor: &mut Cursor<'a>) -> Parsed<Node<'a>> {
    Parser::default().binary(cursor, 0)
}

/// Reads the inside of braces: `let`s, then an expression.
pub fn block(body: Cursor) -> Parsed<Node> {
    Parser::default().block(body)
}

#[derive(Default)]
struct Parser {
    terms: usize,
    /// Operands that are begun and not ended. Prefixes and `else if` recurse without brackets.
    open: usize,
}

impl Parser {
    fn node<'a>(&mut self, cursor: &Cursor, span: Span, kind: NodeKind<'a>) -> Parsed<Node<'a>> {
        let over = |nodes: &[Node]| nodes.iter().map(|node| node.depth + 1).max().unwrap_or(0);
        let depth = match &kind {
            NodeKind::Number(_) | NodeKind::Name(_) => 0,
            NodeKind::Call(_, arguments) => over(arguments),
            NodeKind::Unary(_, operand) => operand.depth + 1,
            NodeKind::Binary(_, operands) => over(&operands[..]),
            NodeKind::If(parts) => over(&parts[..]),
            NodeKind::Block(lets, result) => {
                lets.iter().map(|(_, value)| value.depth).fold(result.depth, usize::max)
            }
        };
        let here = span.last.into();
        if depth > limits::DEPTH {
            return Err(too_deep(cursor, here));
        }
        self.terms += 1;
        if self.terms > limits::TERMS {
            let message =
                format!("this body has more than {} operations and operands", limits::TERMS);
            return Err(cursor.report.error(here, message));
        }
        Ok(Node { kind, span, depth })
    }

    fn block<'a>(&mut self, mut body: Cursor<'a>) -> Parsed<Node<'a>> {
        let span = body.whole_span();
        let mut lets = Vec::new();
        while body.eat("let") {
            if body.at("mut") {
                let help = "write `let` again with the same name";
                return Err(body.report.help(body.span(), "values cannot change", help));
            }
            let name = body.new_name("a name")?;
            body.expect("=")?;
            lets.push((name, self.binary(&mut body, 0)?));
            body.expect(";")?;
        }
        let result = self.binary(&mut body, 0)?;
        if body.at(";") {
            let message = "only a `let` ends in `;`";
            return Err(body.report.help(
                body.span(),
                message,
                "remove it to make this the result",
            ));
        }
        body.finish("an operator or `}`")?;
        if lets.is_empty() {
            return Ok(result);
        }
        self.node(&body, span, NodeKind::Block(lets, Box::new(result)))
    }

    /// Reads operators that bind at least as tightly as level `loosest`.
    fn binary<'a>(&mut self, cursor: &mut Cursor<'a>, loosest: usize) -> Parsed<Node<'a>> {
        let mut left = self.operand(cursor)?;
        while let Some(operator) = cursor.peek()
            && let Some(level) = PRECEDENCE.iter().position(|set| set.contains(&&*operator.text))
            && level >= loosest
        {
            cursor.take(1);
            let right = self.binary(cursor, level + 1)?;
            let span = left.span.to(right.span);
            left = self.node(cursor, span, NodeKind::Binary(operator, Box::new([left, right])))?;
        }
        Ok(left)
    }

    fn operand<'a>(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Node<'a>> {
        if self.open > limits::DEPTH {
            return Err(too_deep(cursor, cursor.span()));
        }
        self.open += 1;
        let node = self.operand_within_limit(cursor)?;
        self.open -= 1;
        if cursor.at(".") {
            let help = "call a function, as in `max(up, 0.0)`";
            return Err(cursor.report.help(
                cursor.span(),
                "values have no methods or fields",
                help,
            ));
        }
        Ok(node)
    }

    fn operand_within_limit<'a>(&mut self, cursor: &mut Cursor<'a>) -> Parsed<Node<'a>> {
        let start = cursor.span();
        if let Some(mut inner) = cursor.group_if("(") {
            let node = self.binary(&mut inner, 0)?;
            return inner.finish("an operator or `)`").map(|()| Node { span: start, ..node });
        }
        if let Some(body) = cursor.group_if("{") {
            return self.block(body).map(|node| Node { span: start, ..node });
        }
        if cursor.eat("if") {
            return self.branches(cursor, start);
        }
        if let Some(operator) = cursor.next_if(|token| token.is("-") || token.is("!")) {
            let operand = self.operand(cursor)?;
            let span = start.to(operand.span);
            return self.node(cursor, span, NodeKind::Unary(operator, Box::new(operand)));
        }
        let is_number = |token: &Token| {
            matches!(token.kind, TokenKind::Integer(_) | TokenKind::Float(_))
                || token.is("Infinity")
        };
        if cursor.peek().is_some_and(is_number) {
            let number = cursor.take(1);
            return self.node(cursor, start, NodeKind::Number(number));
        }
        let name = cursor.word("a value")?;
        let span = start.to(cursor.span());
        let Some(mut list) = cursor.group_if("(") else {
            return self.node(cursor, start, NodeKind::Name(name));
        };
        let mut arguments = Vec::new();
        while !list.is_empty() {
            arguments.push(self.binary(&mut list, 0)?);
            if !list.eat(",") {
                list.finish("an operator, `,` or `)`")?;
            }
        }
        self.node(cursor, span, NodeKind::Call(name, arguments))
    }

    /// What follows `if`.
    fn branches<'a>(&mut self, cursor: &mut Cursor<'a>, start: Span) -> Parsed<Node<'a>> {
        let condition = self.binary(cursor, 0)?;
        let then = self.block(cursor.group("{")?)?;
        if !cursor.eat("else") {
            let help = "add `else { … }` with the value for the other case";
            return Err(cursor.report.help(start, "this `if` has no `else`", help));
        }
        if !cursor.at("if") && !cursor.at("{") {
            return Err(cursor.expected("`{` or `if`"));
        }
        let otherwise = self.operand(cursor)?;
        let span = start.to(otherwise.span);
        self.node(cursor, span, NodeKind::If(Box::new([condition, then, otherwise])))
    }
}

fn too_deep(cursor: &Cursor, span: Span) -> Reported {
    let message = format!("this expression chains more than {} operations", limits::DEPTH);
    cursor.report.help(span, message, "name parts of it with `let`")
}
