//! The fixtures, edited into other folders that users have: sound ones and broken ones.

mod broken;
mod model;
mod sound;
