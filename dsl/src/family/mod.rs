//! `family Granite { like: Mixtral, model_types: ["granitemoe"], names: { … } }`
//!
//! A family says what a `model_type` means. `item` reads one, with `expression` for its values, and
//! `reading` evaluates it for one block of one model.

mod definition;
mod expression;
mod item;
mod reading;
mod resolve;
mod value;

pub use definition::{Definition, Family};
pub use item::{LAYER_FIELDS, ROLES, SHARED_FIELDS, block_fields};
pub use reading::{Model, Reading};
pub(crate) use resolve::resolve;
pub use resolve::{built_in, usual};
pub use value::{Found, Value};
