//! From a survey to a declaration, a shape and tensors.

mod declare;
mod input_scales;
pub(crate) mod round;
mod split;
mod views;

use std::{collections::BTreeSet, mem, sync::Arc};

use nibble_moe_dsl::Spec;
use nibble_moe_spec::{Definition, Fields, GateUpOrder, Matrix, Role, Shape};

use crate::{
    Error, Result,
    exporters::stored_size,
    files::Stored,
    matrix::Wanted,
    model::{Checkpoint, unsuitable_sizes},
    options::{Options, Scope, Shard},
    survey::{Mlp, Projection, Small, Survey, declared},
};
use declare::{check_storage, format_of, part_storage, storage};
use split::Split;

pub use views::TensorView;

/// What a block, its routed experts or a linear is, without its values.
#[derive(Debug, Clone)]
pub struct Description {
    /// What was inferred, as `.moe` text, unless the user gave a declaration.
    pub declaration: Option<String>,
    pub spec: Spec,
    /// This rank's sizes.
    pub shape: Shape,
    /// For `experts`, `shared`, `latent` or `linear`, the formats of its first and last matrix in the
    /// language.
    pub formats: Vec<(&'static str, [String; 2])>,
    /// The epilogue and the routing in the language, where the family decides them.
    pub methods: Option<[String; 2]>,
    /// `[vocabulary, k]`, I32 or I64, where each token's id chooses its experts.
    pub token_table: Option<Stored>,
    /// What the names of the shared expert's tensors start with, whichever rank runs it.
    pub shared_modules: Vec<String>,
}

/// Everything that a block, a layer or a linear is built from.
#[derive(Debug, Clone)]
pub struct Loaded {
    pub description: Description,
    /// The tensors that its spec lists.
    pub tensors: Vec<TensorView>,
}

/// Where one rank finds the tensors that its spec lists, of which no value has been read.
struct Plan {
    description: Description,
    /// With what their tensors' names start with.
    parts: Vec<(String, Arc<Split>)>,
    small: Vec<(String, Small)>,
}

impl Checkpoint {
    /// Reads headers only, and any calibrated input scales.
    pub fn describe(&self, name: &str, scope: Scope, options: &Options) -> Result<Description> {
        Ok(self.plan(name, scope, options)?.description)
    }

    /// The names of the stored tensors that [`Self::load`] needs, for a host that will bring them.
    pub fn sources(&self, name: &str, scope: Scope, options: &Options) -> Result<BTreeSet<String>> {
        let asked = Arc::default();
        let mut watched = self.clone();
        watched.folder = self.folder.watched(Arc::clone(&asked));
        watched.plan(name, scope, &Options { quantize: None, ..options.clone() })?;
        Ok(asked.lock().map(|mut names| mem::take(&mut *names)).unwrap_or_default())
    }

    /// Also checks every scale, zero point and index that the rank holds. Weights stay unread.
    pub fn load(&self, name: &str, scope: Scope, options: &Options) -> Result<Loaded> {
        let Plan { description, parts, small } = self.plan(name, scope, options)?;
        if let Some(table) = description.token_table.as_ref().filter(|_| !options.by_token_id) {
            return Err(Error::unsupported(format!(
                "`{name}` chooses experts by token id (`{}`), so each call must bring them; \
                 set the checkpoint's `by_token_id` option (Rust and Python), or use a later block",
                table.name
            )));
        }
        let small = small.into_iter().map(|(name, small)| Ok((name, small.values()?)));
        let small = small.collect::<Result<Vec<_>>>()?;
        let listed = description.spec.tensors(&description.shape)?;
        let tensors = listed.iter().map(|it| TensorView::of(it, &parts, &small));
        let mut tensors = tensors.collect::<Result<Vec<_>>>()?;
        options.progress.iter().for_each(|report| views::count_reads(&mut tensors, report));
        parts.iter().try_for_each(|(_, split)| split.check_values())?;
        Ok(Loaded { description, tensors })
    }

    /// A block's routed experts as they are stored, from headers alone.
    pub(crate) fn routed(&self, prefix: &str, options: &Options) -> Result<Mlp> {
        let mut survey = self.survey(prefix, Scope::Experts, options, false)?;
        Ok(survey.parts.remove(&Role::Experts).expect("every survey has them"))
    }

    fn plan(&self, name: &str, scope: Scope, options: &Options) -> Result<Plan> {
        if scope == Scope::Linear {
            return self.linear(name, options);
        }
        options.shard.check()?;
        let mut survey = self.survey(name, scope, options, true)?;
        if let Some(quantize) = &options.quantize {
            let rounded = quantize.experts(&survey.parts[&Role::Experts], &self.folder)?;
            survey.parts.insert(Role::Experts, rounded);
            let rounded = |it: &Matrix| Matrix { format: quantize.format, ..it.clone() };
            survey.definition =
                survey.definition.with_matrices(rounded).with_order(GateUpOrder::Separate);
        }
        if survey.outline.is_none() {
            for part in survey.definition.parts(&survey.shape)? {
                let samples = |role| Some(survey.parts.get(&role)?.samples());
                let found = match part.role.unwrap_or(Role::Experts) {
                    Role::LatentDown => samples(Role::LatentUp).map(|[down, _]| [down; 2]),
                    Role::LatentUp => samples(Role::LatentUp).map(|[_, up]| [up; 2]),
                    role => samples(role),
                };
                found.map(|found| check_storage(&part.definition, found)).transpose()?;
            }
        }

        let shared = survey.parts.get(&Role::Shared).into_iter().flat_map(|mlp| &mlp.projections);
        let shared_modules = shared.map(|it| it.experts[0].module.clone()).collect();
        let parts = survey.split(options)?;
        let Survey { definition, outline, shape, token_table, mut small, .. } = survey;
        let width = parts[&Role::Experts].range.len();
        let shared = parts.get(&Role::Shared).map_or(width, |split| split.range.len());
        let hidden = if scope == Scope::Block { shape.hidden() } else { shape.latent() };
        let shape = shape.to_builder().hidden(hidden).intermediate(width).shared(shared).build()?;
        let samples = |role| Some(parts.get(&role)?.mlp.samples());
        let is_calibrated =
            |role| samples(role).is_some_and(|both| both.iter().all(|it| self.has_input_scale(it)));
        let asked_for = |own: &Definition| options.with_activations(own, is_calibrated);
        let (declaration, spec) = match &outline {
            None => (None, asked_for(&definition).into()),
            Some(outline) => {
                let declare = |like: &Definition| {
                    let stored = |role| Some(part_storage(samples(role)?, role, like));
                    outline.declare(stored, token_table.is_some())
                };
                let (mut text, mut spec) = declare(&definition)?;
                // The activations follow from the formats, which only a first declaration has.
                if options.activations.is_some() {
                    (text, spec) = declare(&asked_for(Definition::of(&spec)))?;
                }
                (Some(text), spec)
            }
        };
        spec.tensors(&shape).map_err(unsuitable_sizes)?;

        let prefix = |role| match role {
            Role::LatentUp => "latent_".into(),
            _ if scope == Scope::Block => format!("{role}."),
            _ => String::new(),
        };
        for part in Definition::of(&spec).parts(&shape)? {
            let role = part.role.unwrap_or(Role::Experts);
            let scales = match role {
                Role::Experts => self.input_scales(name, Definition::of(&spec), &shape, options)?,
                Role::Shared => self.dense_input_scales(&part.definition, &parts[&role].mlp)?,
                _ => continue,
            };
            small.extend(scales.into_iter().map(|(own, it)| (prefix(role) + &own, it)));
        }
        let named =
            [("experts", Role::Experts), ("shared", Role::Shared), ("latent", Role::LatentUp)];
        let formats = named.iter().filter_map(|it| Some((it.0, samples(it.1)?.map(format_of))));
        let (formats, methods) = (formats.collect(), outline.map(|it| it.methods()));
        let description =
            Description { declaration, spec, shape, formats, methods, token_table, shared_modules };
        let parts = parts.into_iter().map(|(role, split)| (prefix(role), Arc::new(split)));
        Ok(Plan { description, parts: parts.collect(), small })
    }

    fn linear(&self, name: &str, options: &Options) -> Result<Plan> {
        if options.shard != Shard::default() {
            let problem = format!("`{name}` is a linear, which is not split; load it whole");
            return Err(Error::usage(problem));
        }
        let module = self.folder.module(self.tied_embedding(name).unwrap_or(name))?;
        let [rows, columns] = stored_size(&module)?;
        let (declared, plain) = (declared(options, Scope::Linear)?, module.tensors.get("weight"));
        let precision = declared.as_ref().map(|it| it.precision).or(options.host.precision);
        let precision = precision.unwrap_or_else(|| self.precision(plain));
        let matrix = self.exporters.read(&module, Wanted { rows, columns, precision });
        let matrix = self.folder.refuse_unindexed(&module.name).and(matrix)?;
        let asked_for = |own: &_| options.with_activations(own, |_| self.has_input_scale(&matrix));
        let unsuitable = |it: Error| Error::checkpoint(format!("`{name}` cannot be run: {it}"));
        let (declaration, spec) = match declared {
            Some(own) => (None, check_storage(&own, [&matrix; 2]).map(|()| asked_for(&own))?),
            None => {
                let fields = storage([&matrix; 2], "", true);
                let text = |fields: &Fields| format!("pub linear Head {}\n", fields.on_lines());
                let plain = nibble_moe_dsl::parse(&text(&fields));
                let plain = plain.map_err(|it| unsuitable(it.into()))?;
                let head = asked_for(Definition::of(&plain.layers()[0]));
                (Some(text(&fields.optional("activations", head.activations()))), head)
            }
        };
        let spec = Spec::from(spec);
        let shape = Shape::linear(columns, rows).map_err(unsuitable)?;
        spec.tensors(&shape).map_err(unsuitable)?;
        let formats = vec![("linear", [&matrix; 2].map(format_of))];
        let mlp = Mlp { projections: vec![Projection { role: "", experts: vec![matrix] }] };
        let small = self.dense_input_scales(Definition::of(&spec), &mlp)?;
        let (methods, token_table, shared_modules) = Default::default();
        let description =
            Description { declaration, spec, shape, formats, methods, token_table, shared_modules };
        let parts = vec![(String::new(), Split::whole(mlp, true).into())];
        Ok(Plan { description, parts, small })
    }
}
