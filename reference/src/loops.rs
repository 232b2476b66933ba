//! The loops that visit every weight. `build.rs` may compile this file alone and link that, so it
//! uses only `core`. A table has the value of every code, so its length says how wide a code is.

#![cfg_attr(loops_alone, no_std)]

/// Defines functions, or declares them where they are linked.
macro_rules! linkable {
    ($($(#[$doc:meta])* pub fn $name:ident($($input:ident: $type:ty),* $(,)?) $(-> $output:ty)? $body:block)*) => {$(
        $(#[$doc])*
        #[cfg(not(loops_linked))]
        #[cfg_attr(loops_alone, unsafe(export_name = linkable!($name)))]
        pub fn $name($($input: $type),*) $(-> $output)? $body

        // SAFETY: it is the function above, from the same compiler for the same target.
        #[cfg(loops_linked)]
        unsafe extern "Rust" {
            #[link_name = linkable!($name)]
            pub safe fn $name($($input: $type),*) $(-> $output)?;
        }
    )*};
    ($name:ident) => { concat!(env!("LOOPS_LIBRARY"), "_", stringify!($name)) };
}

linkable!(
    /// The values of the codes in a run of bytes.
    pub fn look_up(table: &[f32], bytes: &[u8], values: &mut [f32]) {
        match table.len() {
            16 => values.as_chunks_mut().0.iter_mut().zip(bytes).for_each(|(pair, byte)| {
                *pair = [table[usize::from(byte & 15)], table[usize::from(byte >> 4)]];
            }),
            256 => values.iter_mut().zip(bytes).for_each(|(it, &code)| *it = table[code as usize]),
            65536 => values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &code)| {
                *value = table[usize::from(u16::from_le_bytes(code))];
            }),
            codes => {
                let bits = codes.trailing_zeros() as usize;
                for (eight, bytes) in values.chunks_mut(8).zip(bytes.chunks(bits.max(1))) {
                    let mut word =
                        bytes.iter().rev().fold(0, |word, &it| word << 8 | u64::from(it));
                    for value in eight {
                        (*value, word) = (table[word as usize & (codes - 1)], word >> bits);
                    }
                }
            }
        }
    }

    /// The values of scattered 8-bit or 16-bit codes, or with no table, of FP32 numbers. Each lies at
    /// `start` plus its entry in both lists of offsets, of which the second may be empty.
    pub fn gather(
        table: &[f32],
        bytes: &[u8],
        start: usize,
        offsets: [&[usize]; 2],
        values: &mut [f32],
    ) {
        for (index, (value, first)) in values.iter_mut().zip(offsets[0]).enumerate() {
            let at = start + first + offsets[1].get(index).unwrap_or(&0);
            *value = match table.len() {
                0 => f32::from_le_bytes(bytes.as_chunks().0[at]),
                256 => table[usize::from(bytes[at])],
                _ => table[usize::from(u16::from_le_bytes(bytes.as_chunks().0[at]))],
            };
        }
    }

    /// Gives each column its block's value, if there are any. Blocks are runs of `span`, unless
    /// `groups` names each column's.
    pub fn spread(of_blocks: &[f32], span: usize, groups: &[i32], values: &mut [f32]) {
        if groups.is_empty() || of_blocks.is_empty() {
            return values.chunks_mut(span).zip(of_blocks).for_each(|(run, &it)| run.fill(it));
        }
        values.iter_mut().zip(groups).for_each(|(it, &group)| *it = of_blocks[group as usize]);
    }

    /// A row's weights, from its elements and from the zero point, the scale and the offset of each
    /// run of `span`, where there are any. Each is rounded to both numbers of bits in turn, whatever
    /// its exponent.
    pub fn dequantize(factors: [&[f32]; 4], span: usize, bits: [u32; 2], weights: &mut [f64]) {
        let to_even = |value: f64, bits: u32| {
            let (raw, dropped) = (value.to_bits(), f64::MANTISSA_DIGITS - bits);
            let below_half = u64::MAX >> (65 - dropped);
            let carried = raw.wrapping_add(below_half).wrapping_add(raw >> dropped & 1);
            f64::from_bits(carried >> dropped << dropped)
        };
        let [elements, zeros, scales, offsets] = factors;
        for (index, (own, block)) in weights.chunks_mut(span).zip(elements.chunks(span)).enumerate()
        {
            let (zero, scale) = (*zeros.get(index).unwrap_or(&0.0), f64::from(scales[index]));
            let offset = f64::from(*offsets.get(index).unwrap_or(&-0.0));
            for (weight, element) in own.iter_mut().zip(block) {
                let exact = f64::from(element - zero) * scale + offset;
                *weight = to_even(to_even(exact, bits[0]), bits[1]);
            }
        }
    }

    /// Rounds each value times the factor to so many bits, with ties to even. Below E4M3's least
    /// normal number the steps grow no finer.
    pub fn round_in_e4m3_range(values: &mut [f64], factor: f64, bits: u32) {
        let past_its_last_bit = 1.5 * (1u64 << (f64::MANTISSA_DIGITS - bits)) as f64;
        for value in values {
            let shift = leading_bit((*value * factor).abs().max(1.0 / 64.0)) * past_its_last_bit;
            *value = *value * factor + shift - shift;
        }
    }

    pub fn leading_bit(magnitude: f64) -> f64 {
        f64::from_bits(magnitude.to_bits() >> 52 << 52)
    }

    pub fn scale(values: &mut [f64], factor: f64) {
        values.iter_mut().for_each(|value| *value *= factor);
    }

    /// How far from each weight an F16 kernel's may be, and whether that is ever more than zero.
    ///
    /// A kernel lifts the `largest` scale to the top of the type's range. A scale 2^12 below that, or
    /// a weight 2^24 below `top`, the largest possible, may then be subnormal and off by 2^-22 of it.
    pub fn f16_slack(
        weights: &[f64],
        scales: &[f32],
        largest: f64,
        top: f64,
        slack: &mut [f64],
    ) -> bool {
        slack.iter_mut().zip(weights.iter().zip(scales)).fold(
            false,
            |any, (slack, (weight, scale))| {
                let has_small_scale = f64::from(scale.abs()) * f64::from(1 << 12) < largest;
                let is_small = has_small_scale | (weight.abs() * f64::from(1 << 24) < top);
                *slack = if is_small & (*weight != 0.0) { top / f64::from(1 << 22) } else { 0.0 };
                any | (*slack != 0.0)
            },
        )
    }

    /// It compares bits, which vectorises and lets no NaN or infinity be lost.
    pub fn largest_magnitude(values: &[f32]) -> f32 {
        f32::from_bits(values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max))
    }

    /// The largest power of two that divides a value; infinite for zero, which every one divides.
    pub fn quantum(value: f64) -> f64 {
        const FRACTION: u64 = (1 << 52) - 1;
        let bits = value.abs().to_bits();
        match bits {
            0 => f64::INFINITY,
            _ if bits & FRACTION == 0 => value.abs(),
            _ => value.abs() - f64::from_bits(bits & (bits - 1)),
        }
    }

    /// The largest power of two that divides them all.
    pub fn least_quantum(values: &[f64]) -> f64 {
        values.iter().copied().map(quantum).fold(f64::INFINITY, f64::min)
    }

    pub fn drop_signs(values: &mut [f64]) {
        values.iter_mut().for_each(|value| *value = value.abs());
    }

    /// Adds the dot product of each row of `left` with each row of `right` to `sums`, in the order
    /// that `matrixmultiply` has. That is faster, but only where it is optimised.
    pub fn add_products(left: &[f64], right: &[f64], width: usize, sums: &mut [f64]) {
        const RUN: usize = 256;
        const LANES: usize = 16;
        let (rows, mut panel) = (right.len() / width, [[0.0; LANES]; RUN]);
        for (index, right) in right.chunks(LANES * width).enumerate() {
            for run in (0..width).step_by(RUN).map(|start| start..width.min(start + RUN)) {
                for (lane, row) in right.chunks(width).enumerate() {
                    panel.iter_mut().zip(&row[run.clone()]).for_each(|(to, &it)| to[lane] = it);
                }
                for (left, sums) in left.chunks(width).zip(sums.chunks_mut(rows)) {
                    let mut parts = [0.0; LANES];
                    for (value, column) in left[run.clone()].iter().zip(&panel) {
                        parts.iter_mut().zip(column).for_each(|(part, it)| *part += value * it);
                    }
                    sums[index * LANES..].iter_mut().zip(parts).for_each(|(sum, it)| *sum += it);
                }
            }
        }
    }
);

/// Without `std` nothing unwinds. Only a bug of ours gets here, since the tensors were checked.
#[cfg(loops_alone)]
#[panic_handler]
fn abort_on_panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        fn dprintf(file: i32, format: *const core::ffi::c_char, ...) -> i32;
        safe fn abort() -> !;
    }
    // SAFETY: the format ends in a NUL and names no argument.
    unsafe {
        dprintf(2, c"nibble-moe panicked in its loops; an optimised build says where\n".as_ptr())
    };
    abort()
}
