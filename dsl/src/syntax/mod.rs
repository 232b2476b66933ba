//! The shapes that all items share, with no regard to what they mean.

mod cursor;
pub mod expression;
mod fields;
mod module;
mod tokens;

pub use cursor::Cursor;
pub use fields::Fields;
pub use module::{Item, Kind, Module, Use};
pub use tokens::{Token, TokenKind, convert, lex};
