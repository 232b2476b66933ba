//! Hadamard rotations, of activations and of the weights that they meet.

/// Rotates each run of `size` values, in the order that kernels do. It is its own inverse.
pub(crate) fn rotate(values: &mut [f32], size: usize) {
    rotate_in(values, size, |a, b| (a + b, a - b), |value, factor| value * factor);
}

/// The same in any arithmetic.
pub(crate) fn rotate_in<N: Copy>(
    values: &mut [N],
    size: usize,
    sum_and_difference: impl Fn(N, N) -> (N, N),
    times: impl Fn(N, f32) -> N,
) {
    for distance in (0..size.ilog2()).map(|stage| 1 << stage) {
        for pairs in values.chunks_exact_mut(2 * distance) {
            let (firsts, seconds) = pairs.split_at_mut(distance);
            for (a, b) in firsts.iter_mut().zip(seconds) {
                (*a, *b) = sum_and_difference(*a, *b);
            }
        }
    }
    let factor = (size as f64).sqrt().recip() as f32;
    values.iter_mut().for_each(|value| *value = times(*value, factor));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_run_is_multiplied_by_sylvesters_matrix() {
        for size in [16, 32, 256] {
            let given = Vec::from_iter((0..2 * size).map(|at| (at * at % 23) as f32 - 11.0));
            let mut rotated = given.clone();
            rotate(&mut rotated, size);
            for (at, found) in rotated.into_iter().enumerate() {
                let sign = |column: usize| (-1f32).powi(((at % size) & column).count_ones() as i32);
                let run = given[at / size * size..][..size].iter().enumerate();
                let sum: f32 = run.map(|(column, value)| sign(column) * value).sum();
                assert!((found - sum / (size as f32).sqrt()).abs() < 1e-4, "{at} of {size}");
            }
        }
    }
}
