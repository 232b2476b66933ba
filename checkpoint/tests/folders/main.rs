//! The fixtures, edited into other folders that users have: sound ones and broken ones.

mod broken;
mod exporters;
mod families;
mod hosts;
mod model;
mod sound;
