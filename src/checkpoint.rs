//! A checkpoint's tensor views as the runtime's tensors.

use std::{fmt, path::Path, sync::Arc};

use nibble_moe_checkpoint::{Description, Loaded, Options, Rank, Scope, Stored, TensorView};
use nibble_moe_reference::threads;
use nibble_moe_runtime::computed_tensor;

use crate::{Activations, Error, Family, Result, Shape, Spec, Tensor};

/// A Hugging Face model, and how to read it. Clones share its files.
///
/// The files are mapped, not copied. Once one has been written in place, taking weights or reading
/// their tensors fails. What has been built does not depend on them.
///
/// ```
/// use nibble_moe::{Block, Checkpoint, Device};
///
/// let checkpoint = Checkpoint::open("tests/fixtures/mxfp4_gpt_oss")?;
/// let weights = checkpoint.tensor_parallel(0, 2).block("model.layers.0.mlp")?;
/// let block = Block::builder(weights.spec(), weights.shape())
///     .tensors(weights.tensors())
///     .build(&Device::cpu())?;
/// # Ok::<(), nibble_moe::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Checkpoint {
    #[doc(hidden)]
    pub files: Arc<nibble_moe_checkpoint::Checkpoint>,
    /// Our own hosts set these at once.
    #[doc(hidden)]
    pub options: Options,
}

impl Checkpoint {
    /// Reads the configuration and the tensors' names. `model` is a folder, or the name of a model
    /// in the Hugging Face cache, such as `openai/gpt-oss-20b`. Nothing is downloaded.
    ///
    /// If `transformers_weights` names a file or an index, that is read. JSON is read as JSON5, in
    /// UTF-8 or marked UTF-16. A folder may have fewer layers than its configuration, and a tied
    /// head is read from the embedding. A global scale or an NVFP4 block scale must not be
    /// negative.
    pub fn open(model: impl AsRef<Path>) -> Result<Self> {
        let files = Arc::new(nibble_moe_checkpoint::Checkpoint::open(model.as_ref())?);
        Ok(Self { files, options: Options::default() })
    }

    /// Reads one of `ranks` parts of each expert's width, cut between scale blocks. Ranks count
    /// from 0, and their outputs sum to the whole block's.
    pub fn tensor_parallel(mut self, rank: usize, ranks: usize) -> Self {
        self.options.shard.tensor = Rank { index: rank, count: ranks };
        self
    }

    /// Reads one of `ranks` consecutive ranges of the experts. It combines with
    /// [`Self::tensor_parallel`], and the outputs of all ranks sum to the whole block's.
    pub fn expert_parallel(mut self, rank: usize, ranks: usize) -> Self {
        self.options.shard.expert = Rank { index: rank, count: ranks };
        self
    }

    /// Adds a family, which is tried before the built-in ones. `docs/families.md` says how to write
    /// one.
    pub fn family(mut self, family: Family) -> Self {
        self.options.families.push(family);
        self
    }

    /// Takes this in place of what the model's family implies. Its formats must be those of the
    /// tensors.
    pub fn declaration(mut self, spec: Spec) -> Self {
        self.options.declaration = Some(spec);
        self
    }

    /// Quantizes activations as [`Spec::with_activations`] does, with any calibrated scales. Without
    /// this or a declaration they stay 16-bit, however the model was exported. NVFP4 needs calibrated input scales.
    pub fn activations(mut self, activations: Activations) -> Self {
        self.options.activations = Some(activations);
        self
    }

    /// Says what the model calls a module, as in `.name("gate", "w1")`. `docs/families.md` lists
    /// the roles.
    pub fn name(mut self, role: impl Into<String>, name: impl Into<String>) -> Self {
        self.options.names.push((role.into(), name.into()));
        self
    }

    /// Takes a block's unsplit H, I, E and k from this shape, where the configuration has other
    /// names for them.
    pub fn sizes(mut self, shape: &Shape) -> Self {
        self.options.sizes = Some(shape.clone());
        self
    }

    /// Allows blocks that choose experts by token id, such as DeepSeek-V4's first three. Each call
    /// must then bring the ids that [`Weights::token_table`] gives; [`Weights::spec`] insists on it.
    pub fn by_token_id(mut self) -> Self {
        self.options.by_token_id = true;
        self
    }

    /// Has `report` told the bytes read so far and in all, from any thread, as something is built
    /// from the weights.
    pub fn progress(mut self, report: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.options.progress = Some(Arc::new(report));
        self
    }

    /// The folder that holds its `config.json`.
    pub fn folder(&self) -> &Path {
        self.files.path()
    }

    /// The tensor prefix of each MoE block, in layer order. If there is none, the error says what
    /// was looked for.
    pub fn blocks(&self) -> Result<Vec<String>> {
        self.files.blocks(&self.options)
    }

    /// The block with this prefix or, with none, the only block. Otherwise the error lists them.
    pub fn choose_block(&self, prefix: Option<&str>) -> Result<String> {
        self.files.choose_block(prefix, &self.options)
    }

    /// What a [`Block`](crate::Block) is built from. Only the shards that hold it need be present.
    pub fn block(&self, prefix: &str) -> Result<Weights> {
        self.load(prefix, Scope::Block)
    }

    /// A block's routed experts alone, for a [`Layer`](crate::Layer).
    pub fn routed_experts(&self, prefix: &str) -> Result<Weights> {
        self.load(prefix, Scope::Experts)
    }

    /// One matrix, such as `lm_head`, for a [`Linear`](crate::Linear).
    pub fn linear(&self, module: &str) -> Result<Weights> {
        self.load(module, Scope::Linear)
    }

    fn load(&self, name: &str, scope: Scope) -> Result<Weights> {
        self.files.check_unchanged()?;
        let Loaded { description, tensors } =
            threads::run(|| self.files.load(name, scope, &self.options))?;
        let Description { declaration, spec, shape, token_table, .. } = description;
        let spec = spec.needing_ids(token_table.is_some());
        let token_table =
            token_table.map(|table| expert_ids(&table, shape.experts())).transpose()?;
        let tensors = tensors.into_iter().map(|view| self.tensor(view)).collect::<Result<_>>()?;
        Ok(Weights { declaration, spec, shape, tensors, token_table })
    }

    fn tensor(&self, view: TensorView) -> Result<(String, Tensor)> {
        let (TensorView { name, dtype, shape, pieces, read }, files) = (view, self.files.clone());
        let check = move || files.check_unchanged();
        Ok((name, computed_tensor(dtype, &shape, pieces, check, move |piece| read(piece))?))
    }
}

impl fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Checkpoint").field("folder", &self.folder()).finish_non_exhaustive()
    }
}

fn expert_ids(table: &Stored, experts: usize) -> Result<Tensor> {
    let ids = table.integers().unwrap_or_default();
    if let Some(id) = ids.iter().find(|id| !(0..experts as i64).contains(id)) {
        let name = &table.name;
        return Err(Error::checkpoint(format!(
            "`{name}` holds {id}, but there are {experts} experts"
        )));
    }
    Tensor::from_slice(&table.shape, &ids.into_iter().map(|id| id as i32).collect::<Vec<_>>())
}

/// What a block, a layer or a linear is built from, as a [`Checkpoint`] holds it.
#[derive(Debug, Clone)]
pub struct Weights {
    declaration: Option<String>,
    spec: Spec,
    shape: Shape,
    tensors: Vec<(String, Tensor)>,
    token_table: Option<Tensor>,
}

impl Weights {
    /// The declaration that was inferred, as `.moe` text, unless one was given.
    pub fn declaration(&self) -> Option<&str> {
        self.declaration.as_deref()
    }

    /// What it computes.
    pub fn spec(&self) -> Spec {
        self.spec.clone()
    }

    /// Its sizes on this rank.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The tensors that the spec lists, by name, on the host. They are read from the files, an
    /// expert at a time, whenever they are used.
    pub fn tensors(&self) -> impl Iterator<Item = (String, Tensor)> + use<> {
        self.tensors.clone().into_iter()
    }

    /// In a block that chooses experts by token id, each token's: I32 `[vocabulary, top_k]`.
    pub fn token_table(&self) -> Option<&Tensor> {
        self.token_table.as_ref()
    }
}
