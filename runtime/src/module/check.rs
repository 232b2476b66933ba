//! Whether a call's tensors suit what is called.

use std::slice;

use itertools::Itertools;
use nibble_moe_codegen::{
    CallAddresses, DType,
    spec::{Definition, Role},
};

use super::{Job, Prepared, job::Options};
use crate::{
    Error, Result,
    quantizer::QuantizedRows,
    stream::Stream,
    tensor::{Tensor, check_buffers, stride},
};

/// Kernels move the rows of the input and the output in pieces of this many bytes.
const ROW_ALIGNMENT: usize = 16;

/// One of a call's matrices, each of which has a row per token.
struct Operand<'a> {
    name: &'static str,
    tensor: &'a Tensor,
    dtypes: &'a [DType],
    /// If present, it is dense and has this many rows per token.
    slots: Option<usize>,
    columns: usize,
    spacing: Spacing,
    written: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Spacing {
    Dense,
    Strided,
    /// Strided, with every row aligned to `ROW_ALIGNMENT`.
    Aligned,
}

impl Prepared {
    /// The token count of an input, if it has one that is served.
    pub(super) fn tokens_of(&self, x: &Tensor) -> Result<usize> {
        let &[tokens, _] = x.shape() else {
            return Err(Error::tensor(format!(
                "`x` is {}, but must be {} [tokens, {}]",
                x.describe(),
                self.spec.input_dtype(),
                self.shape.hidden()
            )));
        };
        if tokens > self.max_tokens {
            return Err(Error::usage(format!(
                "`x` has {tokens} tokens, but the module was built for at most {}; raise \
                 `max_tokens` or split the batch",
                self.max_tokens
            )));
        }
        Ok(tokens)
    }
}

impl Job {
    pub(crate) fn check(&self, stream: &Stream) -> Result<()> {
        let (layer, options, names) = (&*self.layer, &self.options, self.options.names);
        let Prepared { spec, shape, device, .. } = layer;
        stream.check_device("module is", device)?;
        self.check_arguments()?;
        self.check_borrowed()?;
        let tokens = layer.tokens_of(&self.input)?;
        let quantized = self.check_quantized_input(tokens)?;

        use {DType::*, Spacing::*};
        let (precision, output) = (spec.input_dtype(), layer.output());
        let [input_type, output_type] = [&precision, &output.0].map(slice::from_ref);
        // A linear of any other width stores its values one by one.
        let output_spacing = if output.1.is_multiple_of(8) { Aligned } else { Strided };
        let (experts, top_k) = (shape.experts(), shape.top_k());
        let (ids, weights) =
            options.recorded_choice.as_ref().map(|[ids, weights]| (ids, weights)).unzip();
        let read = Operand::read;
        let written = |name, tensor, dtypes, columns, spacing| {
            read(name, tensor, dtypes, columns, spacing).map(|it| Operand { written: true, ..it })
        };
        let slots = options.unsummed.then_some(top_k);
        let values = quantized.is_none().then_some(&self.input);
        let operands = [
            read("x", values, input_type, shape.hidden(), Aligned),
            read("logits", options.logits.as_ref(), &[F32, Bf16, F16], experts, Strided),
            read(names.ids, options.ids.as_ref(), &[I32, I64], top_k, Dense),
            read(names.weights, options.weights.as_ref(), &[F32], top_k, Dense),
            written(names.recorded_ids, ids, &[I32], top_k, Dense),
            written(names.recorded_weights, weights, &[F32], top_k, Dense),
            written("out", Some(&self.output), output_type, output.1, output_spacing)
                .map(|it| Operand { slots, ..it }),
        ];
        let recorded = options.recorded.iter().filter_map(|(role, tensor)| {
            let (dtype, width) = layer.stages.iter().find(|it| it.role == Some(*role))?.output();
            let dtypes = if dtype == F32 { &[F32] } else { input_type };
            let (name, width) = match role {
                Role::Router => (names.recorded_logits, spec.logit_count(shape)),
                Role::Experts => ("routed", width),
                _ => (role.prefix(), width),
            };
            written(name, Some(tensor), dtypes, width, Strided)
        });
        let recorded = Vec::from_iter(recorded);
        let operands = || operands.iter().flatten().chain(&recorded);
        operands().try_for_each(|operand| operand.check(tokens))?;
        let buffers = || {
            let matrices = operands().map(|it| (it.name, it.tensor, it.written));
            let quantized = quantized
                .into_iter()
                .flat_map(|it| [("x", it.codes, false), ("input_scales", it.scales, false)]);
            let borrowed = self.borrowed().map(|(name, tensor)| (name, tensor, false));
            quantized.chain(matrices).chain(borrowed).chain([("workspace", &self.workspace, true)])
        };
        check_buffers("module", device, buffers)?;
        let (held, needed) = (self.workspace.byte_count(), layer.workspace_bytes(tokens));
        if held < needed {
            return Err(Error::tensor(format!(
                "the workspace has {held} bytes, but `{}` needs {needed} for {tokens} tokens; size \
                 a shared one for the largest `workspace_bytes`",
                spec.name()
            )));
        }
        Ok(())
    }

    fn check_quantized_input(&self, tokens: usize) -> Result<Option<QuantizedRows<'_>>> {
        let (rows, spec) = (self.quantized_input(), &self.layer.spec);
        if rows.is_none() && self.options.input_scales.is_some() {
            let reason = match Definition::of(spec).has_input_scales_per_expert() {
                true => "each of its experts has an input scale of its own",
                false => "it declares no `activations` and no `dispatch`",
            };
            return Err(Error::usage(format!(
                "`{}` takes no quantized input, as {reason}; pass {} values",
                spec.name(),
                spec.input_dtype()
            )));
        }
        let hidden = self.layer.shape.hidden();
        rows.iter().try_for_each(|rows| rows.check(["x", "input_scales"], tokens, hidden))?;
        Ok(rows)
    }

    /// Whether the module takes these arguments together, whatever their tensors are.
    fn check_arguments(&self) -> Result<()> {
        let Options { ids, weights, logits, recorded_choice, names, .. } = &self.options;
        let (options, spec) = (&self.options, &self.layer.spec);
        let definition = Definition::of(spec);
        let refuse =
            |problem| Err(Error::usage(format!("`{}` {problem}", spec.name())).mistyped(true));
        let (is_layer, is_block) = (self.layer.takes_route(), spec.is_block());
        for (name, is_given, is_taken) in [
            (names.ids, ids.is_some(), is_layer || is_block),
            (names.weights, weights.is_some(), is_layer),
            ("logits", logits.is_some(), is_layer),
            ("input_scales", options.input_scales.is_some(), is_layer),
            ("unsummed", options.unsummed, is_layer),
            ("record_routing", recorded_choice.is_some(), is_layer || is_block),
            ("record_logits` or `record_routed", !options.recorded.is_empty(), is_block),
        ] {
            if is_given && !is_taken {
                return refuse(format!("is a {}, and takes no `{name}`", definition.keyword()));
            }
        }
        if ids.is_none() && definition.options.needs_ids {
            return refuse(format!(
                "chooses experts by token id; pass the tokens' rows of `token_table` as `{}`",
                names.ids
            ));
        }
        match (ids, weights, logits) {
            _ if !is_layer => Ok(()),
            (Some(_), Some(_), None) if recorded_choice.is_none() => Ok(()),
            (Some(_), Some(_), None) => refuse(format!(
                "writes `{}` only when it routes from `logits`; these ids and weights are used as \
                 given",
                names.recorded_ids
            )),
            (_, None, Some(_)) if definition.routing().is_some() => Ok(()),
            (_, None, Some(_)) => Err(Error::usage(format!(
                "`{}` declares no routing, so it cannot take logits; pass top-k ids and weights, \
                 or declare `routing`",
                spec.name()
            ))),
            _ => refuse(format!(
                "takes either `{0}` and `{1}`, or `logits` with or without `{0}`",
                names.ids, names.weights
            )),
        }
    }
}

impl<'a> Operand<'a> {
    fn read(
        name: &'static str,
        tensor: Option<&'a Tensor>,
        dtypes: &'a [DType],
        columns: usize,
        spacing: Spacing,
    ) -> Option<Self> {
        Some(Self { name, tensor: tensor?, dtypes, slots: None, columns, spacing, written: false })
    }

    fn check(&self, tokens: usize) -> Result<()> {
        let &Self { name, tensor, dtypes, slots, columns, spacing, .. } = self;
        let shape = || [Some(tokens), slots, Some(columns)].into_iter().flatten();
        let is_mistyped = !dtypes.contains(&tensor.dtype());
        if is_mistyped || !shape().eq(tensor.shape().iter().copied()) {
            let (found, dtypes, shape) =
                (tensor.describe(), dtypes.iter().join(" or "), Vec::from_iter(shape()));
            let problem = format!("`{name}` is {found}, but must be {dtypes} {shape:?}");
            return Err(Error::tensor(problem).mistyped(is_mistyped));
        }
        let (stride, size) = (stride(tensor), tensor.dtype().size());
        let alignment = if spacing == Spacing::Aligned { ROW_ALIGNMENT } else { size };
        let (most_stride, most_span) = (CallAddresses::MAX_STRIDE, CallAddresses::MAX_SPAN);
        let badly_spaced = |rule: &str| {
            format!("has a row stride of {stride}, but {rule}; pass a contiguous copy")
        };
        let problem = if (spacing == Spacing::Dense || slots.is_some()) && stride != columns {
            badly_spaced("must be dense")
        } else if !(stride * size).is_multiple_of(alignment) {
            badly_spaced(&format!("it must be a multiple of {}", alignment / size))
        } else if stride as u64 > most_stride {
            badly_spaced(&format!("the limit is {most_stride}"))
        } else if tokens as u64 * stride as u64 > most_span {
            format!(
                "has {tokens} rows with a stride of {stride}, but may span at most {most_span} \
                 elements; pass a contiguous copy or fewer tokens"
            )
        } else if !tensor.is_aligned(alignment as u64) {
            format!("does not start at a multiple of {alignment} bytes; pass a fresh copy")
        } else {
            return Ok(());
        };
        Err(Error::tensor(format!("`{name}` {problem}")))
    }
}
