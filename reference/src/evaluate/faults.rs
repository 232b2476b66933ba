//! Values in the host's tensors that a layer refuses.

use nibble_moe_spec::GlobalScale;
use rayon::prelude::*;

use super::stored::Stored;
use crate::{loops, places::Places};

impl Stored {
    /// The first fault of an expert, if any. Only a routed one's index is told.
    pub(super) fn fault(&self, index: usize, is_routed: bool) -> Option<String> {
        let (expert, Places { source, format, scales, .. }) = (self.expert(index), &self.places);
        let fault = |part, value: &dyn ToString, place: &[(&str, usize)], rule: &str| {
            let place =
                is_routed.then_some(("local expert", index)).into_iter().chain(place.to_vec());
            let place = Vec::from_iter(place.map(|(axis, at)| format!("{axis} {at}"))).join(", ");
            let place = if place.is_empty() { place } else { format!(" for {place}") };
            Some(format!("`{}` is {}{place}; {rule}", source.tensor(part), value.to_string()))
        };

        if let Some((kind, scale)) = expert.global_scale
            && (!scale.is_finite() || (kind == GlobalScale::Divisor && scale == 0.0))
        {
            let rule = "a global scale must be finite, and a divisor must not be zero";
            return fault("global_scale", &scale, &[], rule);
        }
        let groups = scales.grid[1] as i32;
        if let Some(at) = expert.group_index.iter().position(|it| !(0..groups).contains(it)) {
            let rule =
                format!("a row has {groups} scales, so an index must be 0 to {}", groups - 1);
            return fault("group_index", &expert.group_index[at], &[("column", at)], &rule);
        }

        let has_bad_codes = !loops::largest_magnitude(&self.elements).is_finite();
        let last_code = self.elements.len() - 1;
        (0..source.rows).into_par_iter().find_map_first(|own| {
            let row = ("row", self.places.row(own));
            if let Some((at, scale)) = first_beyond(f32::MAX, &expert.scales(own)) {
                let rule =
                    "every scale must be finite, so check the tensor and the declared scale layout";
                return fault("scale", &scale, &[row, ("block", at)], rule);
            }
            if let Some((at, offset)) = first_beyond(f32::MAX, &expert.offsets(own)) {
                return fault("offset", &offset, &[row, ("block", at)], "it must be finite");
            }
            if let Some((at, zero)) = first_beyond(last_code as f32, &expert.zero_points(own)) {
                let rule = format!(
                    "a zero point is 0 to {last_code} and has a byte of its own, so check the \
                     tensor and the declared scale layout"
                );
                return fault("zero_point", &zero, &[row, ("block", at)], &rule);
            }
            let weights = has_bad_codes.then(|| expert.look_up(own, &self.elements))?;
            let (at, _) = first_beyond(f32::MAX, &weights)?;
            let stored = expert.look_up(own, &Vec::from_iter(format.element.values()));
            let rule = format!("every weight must be finite as {}", self.precision.dtype());
            fault("weight", &stored[at], &[row, ("column", at)], &rule)
        })
    }
}

/// The first value that is a NaN or of a greater magnitude, with its place.
fn first_beyond(limit: f32, values: &[f32]) -> Option<(usize, f32)> {
    let is_beyond = |value: f32| value.is_nan() || value.abs() > limit;
    let values = is_beyond(loops::largest_magnitude(values)).then_some(values)?.iter();
    values.copied().enumerate().find(|&(_, value)| is_beyond(value))
}
