//! Listing and forcing schedules.

use std::ops::RangeInclusive;

use nibble_moe::{Error, Result};
use pyo3::prelude::*;

use super::Built;

#[pyclass(frozen, eq, hash, module = "nibble_moe._native")]
#[derive(PartialEq, Hash)]
pub(crate) struct Schedule(nibble_moe::Schedule);

#[pymethods]
impl Schedule {
    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

impl Built {
    pub fn schedules(&self, tokens: usize) -> Result<Vec<Schedule>> {
        let listed = match self {
            Self::Layer(layer) => layer.schedules(tokens),
            Self::Linear(linear) => linear.schedules(tokens),
            Self::Block(_) => Err(of_a_block()),
        };
        Ok(listed?.into_iter().map(Schedule).collect())
    }

    pub fn with_schedule(&self, tokens: RangeInclusive<usize>, new: &Schedule) -> Result<Self> {
        match self {
            Self::Layer(layer) => layer.with_schedule(tokens, &new.0).map(Self::Layer),
            Self::Linear(linear) => linear.with_schedule(tokens, &new.0).map(Self::Linear),
            Self::Block(_) => Err(of_a_block()),
        }
    }
}

fn of_a_block() -> Error {
    Error::usage("a block has no one schedule".into())
}
