//! What a block holds, from the configuration and the files' headers alone.

mod fused;
mod mlp;
mod outline;
mod small;

use std::collections::BTreeMap;

use nibble_moe_dsl::family::{Found, Reading, usual};
use nibble_moe_spec::{
    self as spec, Definition, Fields, GateUpOrder, Kind, Precision, Role, Shape, ShapeBuilder,
};

use crate::{
    Error, Result,
    exporters::{Exporters, stored_size},
    files::{Folder, INTEGERS, Stored, is_under, resolve, stem},
    matrix::{Matrix, Wanted},
    model::{Checkpoint, Names, Settings, family, unsuitable_sizes},
    options::{Options, Scope},
};
use mlp::Sought;
use small::TOKEN_TABLE;
pub(crate) use {
    mlp::{Mlp, Projection},
    outline::Outline,
    small::Small,
};

/// What the names of a block's matrices start with, as a declaration has them.
const MATRICES: &str =
    "experts.gate experts.up experts.gate_up experts.down shared latent_down latent_up";

/// With [`Scope::Experts`], nothing is read but what a layer has.
pub(crate) struct Survey {
    /// What the block computes. If there is an outline, its formats are placeholders.
    pub definition: Definition,
    /// Unless the user has declared the block.
    pub outline: Option<Outline>,
    /// Of the unsplit block, but for its local experts.
    pub shape: Shape,
    /// The routed experts, any shared expert, and under `LatentUp` any latent projections.
    pub parts: BTreeMap<Role, Mlp>,
    pub token_table: Option<Stored>,
    /// The other tensors, by the names that the declaration has for them.
    pub small: Vec<(String, Small)>,
}

impl Checkpoint {
    /// Learns what a block computes, and finds its tensors. Settings that would change the result
    /// matter only if it `is_run`.
    pub(crate) fn survey(
        &self,
        prefix: &str,
        scope: Scope,
        options: &Options,
        is_run: bool,
    ) -> Result<Survey> {
        let (Self { folder, exporters, .. }, declared) = (self, declared(options, scope)?);
        let (family, names) = &self.family(options, scope)?;
        let container = self.container(prefix, names);
        let container = container.ok_or_else(|| self.no_such_block(prefix, options))?;
        let host = &options.host;
        if declared.is_none() && family.is_none() && host.epilogue.is_none() {
            return Err(self.unknown_family(prefix));
        }
        let (family, settings) = (family.unwrap_or(usual()), Settings::new(self, prefix)?);
        let reading = &Reading::new(family, &settings);
        let shape = family::shape(reading, options.sizes.as_ref(), host.top_k)?;
        let (definition, outline) = match declared {
            Some(definition) => (definition, None),
            None => {
                let outline = Outline::new(family, reading, scope, host)?;
                let stored = self.provisional_storage(prefix, names, reading, host.precision)?;
                if is_run && host.routing.is_none() {
                    reading.check_assumptions()?;
                }
                let (_, spec) = outline.declare(stored, false)?;
                spec.tensors(&shape).map_err(|error| outline.blame(error))?;
                (Definition::of(&spec).clone(), Some(outline))
            }
        };
        let transposed = reading.get("transposed")?.optional(Found::flag)?;
        let local = options.shard.local_experts(shape.experts())?;
        let shape = shape.to_builder().local_experts(local).build()?;
        let (parts, token_table, small, known) = Default::default();
        let found = Survey { definition, outline, shape, parts, token_table, small };
        let surveyor = Surveyor {
            checkpoint: self,
            folder,
            exporters,
            prefix,
            scope,
            names,
            reading,
            transposed,
            known,
            found,
        };
        let survey = surveyor.survey(&container);
        // An incomplete index is the cause of whatever the survey found missing.
        folder.refuse_unindexed(prefix).and(survey)
    }

    /// Stands in until the tensors are found, which takes knowing what the block computes.
    fn provisional_storage(
        &self,
        prefix: &str,
        names: &Names,
        reading: &Reading,
        precision: Option<Precision>,
    ) -> Result<impl Fn(Role) -> Option<Fields> + use<>> {
        let shared = self.shared_module(prefix, &names.for_shared());
        let has_shared = family::shared_width(reading)?.map_or(shared.is_some(), |width| width > 0);
        let weights = |name: &String| self.folder.stem(prefix, name).weights().transpose();
        let of_router = || {
            let router = names.all("router").iter().find_map(weights).transpose()?;
            Ok::<_, Error>(self.precision(router.as_ref().map(|(_, weight)| weight)))
        };
        let precision = precision.map_or_else(of_router, Ok)?;
        let latent = family::latent_width(reading)?.map(|_| Role::LatentUp);
        let roles = [Some(Role::Experts), has_shared.then_some(Role::Shared), latent];
        let plain = Fields::default().with("weights", format!("Bf16 as {precision}"));
        Ok(move |role| roles.contains(&Some(role)).then(|| plain.clone()))
    }
}

/// The user's. A block's also serves for its experts, and a layer's for a block with only a router.
pub(crate) fn declared(options: &Options, scope: Scope) -> Result<Option<Definition>> {
    let Some(definition) = options.declaration.as_ref().map(Definition::of).cloned() else {
        return Ok(None);
    };
    let problem = match (scope, definition.kind() == Kind::Linear) {
        (Scope::Linear, true) => return Ok(Some(definition)),
        (Scope::Linear, false) => "is not a `linear`, but a single matrix is being read",
        (_, true) => "is a `linear`, but an MoE block is being read; declare a `block`",
        (Scope::Experts, _) => return Ok(Some(definition.without_block())),
        _ if definition.routing().is_none() => "has no `routing`, so a block cannot choose experts",
        _ => return Ok(Some(definition.into_block())),
    };
    Err(Error::usage(format!("`{}` {problem}", definition.name())))
}

struct Surveyor<'a> {
    checkpoint: &'a Checkpoint,
    folder: &'a Folder,
    exporters: &'a Exporters,
    prefix: &'a str,
    scope: Scope,
    names: &'a Names,
    reading: &'a Reading<'a>,
    /// Whether a bare parameter is transposed where its shape does not show it.
    transposed: Option<bool>,
    /// The tensors outside the parts that have been accounted for.
    known: Vec<String>,
    found: Survey,
}

impl Surveyor<'_> {
    /// `container` is the module of the routed experts.
    fn survey(mut self, container: &str) -> Result<Survey> {
        let (block, down) =
            (self.found.definition.block().cloned(), self.small_matrix("latent_down"));
        if self.is_declared() && down.exists() && family::latent_width(self.reading)?.is_none() {
            let [width, _] = stored_size(&self.folder.module(&down.name)?)?;
            self.resize(|shape| shape.latent(width))?;
        }
        let experts = self.routed(container)?;
        self.found.token_table = self.token_table()?;
        self.add(Role::Experts, experts, "biases.routed")?;
        if let Some(declared) = block.as_ref().and_then(|block| block.shared.as_ref()) {
            let shared = self.shared(&declared.mlp)?;
            self.add(Role::Shared, shared, "biases.dense")?;
        }
        if block.is_some_and(|block| block.latent.is_some()) {
            self.add(Role::LatentUp, self.latent()?, "biases.dense")?;
        }
        self.add_smalls()?;
        self.refuse_strays(container).map(|()| self.found)
    }

    fn is_declared(&self) -> bool {
        self.found.outline.is_none()
    }

    fn resize(&mut self, change: impl FnOnce(ShapeBuilder) -> ShapeBuilder) -> Result<()> {
        self.found.shape =
            change(self.found.shape.to_builder()).build().map_err(unsuitable_sizes)?;
        Ok(())
    }

    fn wanted(&self, rows: usize, columns: usize) -> Wanted {
        Wanted { rows, columns, precision: self.found.definition.precision }
    }

    fn routed(&self, container: &str) -> Result<Mlp> {
        let Survey { definition, shape, .. } = &self.found;
        let part = definition.mlp().expect("it is a layer or a block");
        let up = [shape.intermediate(), shape.latent()];
        let mlp = if self.names.is_fused(self.folder, container) {
            let sought = self.sought(container, self.names, part, up)?;
            self.fused(container, &sought, shape.experts(), shape.local_experts())?
        } else {
            self.numbered(container, part, up)?
        };
        if !self.is_mtp() {
            mlp.samples().into_iter().try_for_each(|it| self.exporters.check_routed(it))?;
        }
        Ok(mlp)
    }

    fn shared(&mut self, part: &spec::Mlp) -> Result<Mlp> {
        let (folder, names) = (self.folder, &self.names.for_shared());
        let Some(module) = &self.checkpoint.shared_module(self.prefix, names) else {
            return Err(Error::checkpoint(format!(
                "the shared expert is missing: there is no projection under `{}`",
                resolve(self.prefix, names.pick("shared", |_| true))
            )));
        };
        let stated = if self.is_declared() { None } else { family::shared_width(self.reading)? };
        let stored = || stored_size(&folder.module(&names.stem(folder, module, "down").name)?);
        let width = stated.map_or_else(|| stored().map(|[_, columns]| columns), Ok)?;
        self.resize(|shape| shape.shared(width))?;
        let sought = self.sought(module, names, part, [width, self.found.shape.hidden()])?;
        match sought.iter().all(|it| folder.stem(module, it.name).is_linear()) {
            true => self.linears(&[module], &sought),
            false => self.fused(module, &sought, 1, 0..1),
        }
    }

    fn latent(&self) -> Result<Mlp> {
        let (hidden, width) = (self.found.shape.hidden(), self.found.shape.latent());
        let [down, up] = ["latent_down", "latent_up"].map(|role| self.small_matrix(role).name);
        let sought =
            |role, name, wanted| Sought { role, name, wanted, order: GateUpOrder::Separate };
        let down = sought("down.", &down, self.wanted(width, hidden));
        self.linears(&[""], &[down, sought("up.", &up, self.wanted(hidden, width))])
    }

    /// Takes a part, if its biases are as the family's field `biases` says.
    fn add(&mut self, role: Role, mlp: Mlp, biases: &str) -> Result<()> {
        let matrix @ Matrix { module, bias, .. } = mlp.samples()[0];
        if role != Role::LatentUp && !self.is_mtp() {
            self.exporters.vet_unquantized(matrix, self.folder)?;
        }
        match (self.stated(biases)?, bias) {
            (Some((true, cause)), None) => {
                let problem = format!("`{module}` has no bias, but {cause}, which calls for one");
                return Err(Error::checkpoint(problem));
            }
            (Some((false, cause)), Some(bias)) if !self.exporters.may_add_biases() => {
                return Err(bias.but(cause));
            }
            _ => self.found.parts.insert(role, mlp),
        };
        Ok(())
    }

    /// All that the declaration lists beside its matrices. Of a tensor with a row for each expert,
    /// a rank takes the rows of its own.
    fn add_smalls(&mut self) -> Result<()> {
        let (shape, is_block) = (self.found.shape.clone(), self.scope == Scope::Block);
        let own = shape.to_builder().hidden(if is_block { shape.hidden() } else { shape.latent() });
        let whole = own.clone().local_experts(0..shape.experts());
        let [own, whole] = [own, whole].map(|it| self.found.definition.tensors(&it.build()?));
        for (own, whole) in own.map_err(unsuitable_sizes)?.iter().zip(&whole?) {
            let name = format!("{}{}", if is_block { "" } else { "experts." }, own.name());
            if MATRICES.split(' ').any(|matrix| is_under(&name, matrix)) {
                continue;
            }
            let small = match self.small(&name, whole)? {
                Small::Tensor(all) if own.shape() != whole.shape() => {
                    Small::Tensor(all.rows(shape.local_experts()))
                }
                small => small,
            };
            self.found.small.push((own.name().into(), small));
        }
        Ok(())
    }

    fn token_table(&mut self) -> Result<Option<Stored>> {
        if self.found.definition.routing().is_none() && !self.is_declared() {
            return Ok(None);
        }
        let (name, prefix) = (resolve(&self.small_matrix("router").name, TOKEN_TABLE), self.prefix);
        let table = self.folder.has(&name).then(|| {
            let table = self.folder.get(&name)?;
            let tokens = table.shape.first().copied().unwrap_or(1);
            table.expect(INTEGERS, &[tokens, self.found.shape.top_k()])
        });
        let table = table.transpose()?;
        let stated = if self.is_mtp() { None } else { self.stated("by_token_id")? };
        match (stated, &table) {
            (Some((true, cause)), None) => Err(Error::checkpoint(format!(
                "{cause}, so `{prefix}` chooses experts by token id, but there is no tensor `{name}`"
            ))),
            (Some((false, cause)), Some(table)) => Err(Error::checkpoint(format!(
                "{cause}, so `{prefix}` does not choose experts by token id, but {table}"
            ))),
            (_, None) => Ok(None),
            (_, Some(_)) => {
                // Such a layer may keep a selection bias that nothing reads.
                let unused = self.names.all("selection_bias").iter().map(|it| resolve(prefix, it));
                self.known.extend(unused.chain([name]));
                Ok(table)
            }
        }
    }

    /// A flag of the family, with a clause that says why. A declaration overrules them all.
    fn stated(&self, field: &str) -> Result<Option<(bool, String)>> {
        if self.is_declared() {
            return Ok(None);
        }
        let found = self.reading.get(field)?;
        let cause = || self.checkpoint.config.root().get("model_type").to_string();
        Ok(found.optional(Found::flag)?.map(|flag| (flag, found.cause.unwrap_or_else(cause))))
    }

    /// A layer's logits are the host's, but whatever else lies in the router's module could change
    /// how they are ranked. Returns that module.
    fn excuse_router(&mut self) -> Option<String> {
        self.found.definition.routing()?;
        let router = self.small_matrix("router");
        let has_bias = self.is_declared()
            || self.stated("router.bias").is_ok_and(|it| it.is_some_and(|it| it.0));
        let has_bias = has_bias || self.exporters.may_add_biases();
        let is_its_own = |suffix: &str| {
            ["weight", "input_", "q", "scales", "g_idx"].iter().any(|it| suffix.starts_with(it))
                || (suffix == "bias" && has_bias)
        };
        self.known.extend(router.names().filter(|it| is_its_own(&it.1)).map(|it| it.0.into()));
        Some(router.name)
    }

    fn refuse_strays(&mut self, container: &str) -> Result<()> {
        let (folder, prefix, names) = (self.folder, self.prefix, self.names);
        let modules = match self.scope {
            Scope::Block => {
                [Some(prefix.into()), self.checkpoint.shared_module(prefix, &names.for_shared())]
            }
            _ => [(container != prefix).then(|| container.into()), self.excuse_router()],
        };
        let matrices = self.found.parts.values().flat_map(|mlp| &mlp.projections);
        let others = names.all("others").iter().map(|it| resolve(prefix, it));
        let stems = Vec::from_iter(matrices.map(|it| it.experts[0].module.clone()).chain(others));
        let are_numbered = !names.is_fused(folder, container);
        let is_known = |name: &str| {
            let expert = name.strip_prefix(container).and_then(|rest| rest.split('.').nth(1));
            let is_number = |text: &str| text.parse().is_ok_and(|it: usize| it.to_string() == text);
            (are_numbered && is_under(name, container) && expert.is_some_and(is_number))
                || self.known.iter().any(|it| it == name)
                || stems.iter().any(|it| stem::suffix(name, it).is_some())
        };
        let inside = |module| folder.names_starting_with(&format!("{module}."));
        let mut inside = modules.iter().flatten().flat_map(inside);
        let Some(name) = inside.find(|name| !is_known(name)) else { return Ok(()) };
        let (whose, remedy) = match self.is_declared() {
            true => ("the declaration has", "declare that part of the block, or give its name"),
            false => ("this family and configuration have", "declare a family that names it"),
        };
        let problem = "no such tensor, and ignoring it could change the result";
        Err(folder.get(name)?.but(format!("{whose} {problem}; {remedy}")))
    }

    /// Multi-token-prediction blocks often stay in BF16 with no word of it in the configuration.
    fn is_mtp(&self) -> bool {
        let layers = self.checkpoint.config.get("num_hidden_layers").count().unwrap_or(usize::MAX);
        let is_past = |part: &str| part.parse().is_ok_and(|it: usize| it >= layers);
        self.prefix.split('.').any(|part| part.starts_with("mtp") || is_past(part))
    }
}
