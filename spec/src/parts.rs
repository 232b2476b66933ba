//! The layers, linears and norms that a block runs as.

use crate::{
    Block, Body, Buffer, Definition, Element, Error, ErrorKind, Format, GlobalScale, Linear,
    Matrix, Options, Precision, Role, Shape, TensorSpec, Wiring,
};

/// Keeps each row of the logits aligned.
const ROUTER_GRANULE: usize = 8;

/// A layer, a linear or a norm, alone or within a block.
#[derive(Debug, Clone, PartialEq)]
pub struct Part {
    /// `None` if it is alone.
    pub role: Option<Role>,
    /// Not a block. Only the router, and the parts that write the block's output, may have FP32
    /// output.
    pub definition: Definition,
    pub shape: Shape,
    pub wiring: Wiring,
}

impl Part {
    /// What is no block, on its own.
    pub fn alone(definition: Definition, shape: Shape) -> Self {
        Self { role: None, definition, shape, wiring: Wiring::ALONE }
    }

    /// What it computes before that is scaled and added to another part's result.
    pub fn unjoined(&self) -> Definition {
        let mut definition = self.definition.clone();
        definition.f32_output |= self.wiring.accumulates;
        if let Body::Dense { scale, .. } | Body::Norm { scale, .. } = &mut definition.body {
            *scale = 1.0;
        }
        definition
    }

    /// What the names of its tensors start with, dot included.
    pub fn prefix(&self) -> String {
        self.role.map_or(String::new(), |role| format!("{}.", role.prefix()))
    }

    /// Its tensors, under the names that they have in its block.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        let mut tensors = self.definition.own_tensors(&self.shape);
        tensors.iter_mut().for_each(|tensor| tensor.name.insert_str(0, &self.prefix()));
        tensors
    }

    /// Says which part an error of its own is about.
    pub fn blame(&self, error: Error) -> Error {
        let Some(role) = self.role else { return error };
        let sizes = match role {
            Role::Shared => ", whose `intermediate` is the shape's `shared`",
            Role::LatentUp => ", whose `hidden` is the shape's `latent`",
            _ => "",
        };
        let (prefix, kind) = (role.prefix(), error.kind());
        let sizes = match kind {
            ErrorKind::Shape => sizes,
            ErrorKind::Layout | ErrorKind::Tensor | ErrorKind::Tiling => "",
            _ => return error,
        };
        Error::new(kind, format!("in the block's `{prefix}`{sizes}: {error}"))
    }
}

impl Definition {
    /// A block's parts, in the order that they run. Anything else is its own only part.
    pub fn parts(&self, shape: &Shape) -> Result<Vec<Part>, Error> {
        let Some(block) = self.block() else {
            return Ok(vec![Part::alone(self.clone(), shape.clone())]);
        };
        self.check_block(block, shape)?;
        let part = |role| {
            let (body, own_shape) = block.part(role, self.precision, shape)?;
            let wiring = block.wiring(role, shape);
            let f32_output = wiring.output == Buffer::LOGITS
                || (wiring.output == Buffer::Output && self.f32_output);
            let options = self.options_of(role);
            let definition = Self { body, precision: self.precision, f32_output, options };
            Ok(Part { role: Some(role), definition, shape: own_shape, wiring })
        };
        Role::ALL.into_iter().filter(|&role| block.has(role)).map(part).collect()
    }

    fn options_of(&self, role: Role) -> Options {
        let suffix = match role {
            Role::Experts => return self.options.clone(),
            Role::Shared => "Shared",
            Role::LatentDown | Role::LatentUp => "Latent",
            _ => "",
        };
        let Options { ref name, pdl, batch_invariant, .. } = self.options;
        Options { name: format!("{name}{suffix}"), pdl, batch_invariant, ..Options::default() }
    }

    fn check_block(&self, block: &Block, shape: &Shape) -> Result<(), Error> {
        let (name, choices, local) = (self.name(), block.choices(shape), shape.local_experts());
        if choices > Block::MAX_CHOICES {
            return Err(Error::shape(format!(
                "with its identity and zero experts `{name}` has {choices}, and the limit is {}",
                Block::MAX_CHOICES
            )));
        }
        let after_sum =
            [Role::PostExpertsNorm, Role::OutputNorm].into_iter().find(|&it| block.has(it));
        match after_sum.filter(|_| local.len() < shape.experts()) {
            Some(role) => Err(Error::shape(format!(
                "`{name}` holds only experts {local:?} of {}, but its `{}` needs the sum of all; \
                 leave that norm out, and apply it once the ranks' outputs are summed",
                shape.experts(),
                role.prefix()
            ))),
            None => Ok(()),
        }
    }

    /// The field, if any, that makes it wrong to give each rank a share of every expert's
    /// intermediate channels and sum the outputs: a norm of a partial result is not part of the norm.
    pub fn needs_whole_experts(&self) -> Option<&'static str> {
        let roles = [Role::PostExpertsNorm, Role::SharedNorm, Role::OutputNorm];
        let of_block = self.block().and_then(|it| roles.into_iter().find(|&role| it.has(role)));
        self.norm().map(|_| "result_norm").or(of_block.map(Role::prefix))
    }

    /// The tensors that it is built from at this shape.
    pub fn tensors(&self, shape: &Shape) -> Result<Vec<TensorSpec>, Error> {
        self.check_sizes(shape)?;
        let Some(block) = self.block() else { return Ok(self.own_tensors(shape)) };
        let (dtype, choices) = (self.precision.dtype(), block.choices(shape));
        let float = |name, shape: &[usize]| TensorSpec::any_float(name, dtype, shape);
        let mut tensors = vec![float(Block::ROUTER_WEIGHT, &[choices, shape.hidden()])];
        if block.router_bias {
            tensors.push(float(Block::ROUTER_BIAS, &[choices]));
        }
        for part in self.parts(shape)?.iter().filter(|part| part.role != Some(Role::Router)) {
            tensors.extend(part.tensors());
        }
        if block.is_gated() {
            tensors.push(float(Block::SHARED_GATE_WEIGHT, &[1, shape.hidden()]));
        }
        Ok(tensors)
    }
}

impl Block {
    /// What a part that it has computes, and at which sizes.
    fn part(
        &self,
        role: Role,
        precision: Precision,
        shape: &Shape,
    ) -> Result<(Body, Shape), Error> {
        let hidden = shape.hidden();
        let width = if self.latent.is_some() { shape.latent() } else { hidden };
        let scale = match &self.shared {
            Some(shared) if self.wiring(role, shape).accumulates => shared.scale,
            _ => 1.0,
        };
        let (body, input, output) = match (role, &self.latent, &self.shared) {
            (Role::Router, ..) => {
                let rows = self.choices(shape) + usize::from(self.is_gated());
                let columns = if self.has(Role::RouterNorm) { 2 * hidden } else { hidden };
                let (element, global) = (Element::plain(precision), Some(GlobalScale::Multiplier));
                let matrix = Matrix::row_major(Format { element, scale: None, global });
                let router = Linear { matrix, bias: self.router_bias, activations: None };
                (Body::Linear(router), columns, rows.next_multiple_of(ROUTER_GRANULE))
            }
            (Role::LatentDown, Some([down, _]), _) => (Body::Linear(down.clone()), hidden, width),
            (Role::LatentUp, Some([_, up]), _) => (Body::Linear(up.clone()), width, hidden),
            (Role::Shared, _, Some(shared)) => {
                (Body::Dense { mlp: shared.mlp.clone(), scale }, hidden, shape.shared())
            }
            (Role::Experts, ..) => {
                let (first, local) = (shape.experts(), shape.local_experts());
                let count = if local.start == 0 { self.identity_experts } else { 0 };
                let identity_ids = if count > 0 { first..first + count } else { 0..0 };
                let own =
                    shape.to_builder().hidden(width).latent(width).shared(shape.intermediate());
                let own = own.experts(self.choices(shape)).local_experts(local).build()?;
                return Ok((Body::Routed { experts: self.experts.clone(), identity_ids }, own));
            }
            _ => {
                let norm = self.norms[&role];
                let is_latent = matches!(role, Role::PreExpertsNorm | Role::PostExpertsNorm);
                let input = if is_latent { width } else { hidden };
                let output = if norm.keeps_remainder { 2 * input } else { input };
                (Body::Norm { norm, scale }, input, output)
            }
        };
        Ok((body, Shape::linear(input, output)?))
    }
}
