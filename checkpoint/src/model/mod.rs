//! An open model folder: which family it is of, and where its blocks are.

mod blocks;
pub(crate) mod family;
mod names;
mod settings;
mod unknown;

use std::{
    path::Path,
    sync::{Arc, Once},
};

pub(crate) use family::unsuitable_sizes;
pub(crate) use names::Names;
use nibble_moe_spec::Precision;
use safetensors::Dtype;
pub(crate) use settings::Settings;

use crate::{
    Result,
    exporters::Exporters,
    files::{Config, Folder, Stored, TensorFile, locate},
};

#[derive(Clone)]
pub struct Checkpoint {
    pub(crate) config: Arc<Config>,
    pub(crate) exporters: Arc<Exporters>,
    pub(crate) folder: Folder,
    /// Guards the warning that none of a user's families is for this model.
    unused_families: Arc<Once>,
}

impl Checkpoint {
    /// Reads the configuration and tensor names of whatever [`locate`] finds. Shards are mapped when
    /// first needed.
    pub fn open(model: &Path) -> Result<Self> {
        Self::with_folder(model, Folder::open)
    }

    /// A model's configuration with just these tensors, for a host that has loaded some itself.
    pub fn of_tensors(model: &Path, tensors: Vec<Stored>) -> Result<Self> {
        Self::with_folder(model, |path, _| Ok(Folder::of_tensors(path, tensors)))
    }

    fn with_folder(
        model: &Path,
        folder: impl FnOnce(&Path, &Config) -> Result<Folder>,
    ) -> Result<Self> {
        let path = locate(model)?;
        let config = Config::read(&path)?;
        let (exporters, folder) = (Exporters::of(&config)?, folder(&path, &config)?);
        let (config, exporters) = (config.into(), exporters.into());
        Ok(Self { config, exporters, folder, unused_families: Once::new().into() })
    }

    /// The same model with new values, which a host has under the files' names. It reads only
    /// these, so the files may since have changed or gone.
    pub fn holding(&self, tensors: impl IntoIterator<Item = Stored>) -> Self {
        Self { folder: self.folder.holding(tensors), ..self.clone() }
    }

    /// The folder that holds `config.json`.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Every file of weights that it has, or that its index names.
    pub fn shard_paths(&self) -> Vec<&Path> {
        self.folder.shards.iter().map(|shard| &*shard.path).collect()
    }

    /// Fails if a file that it has mapped was written in place since. It goes before any reading.
    pub fn check_unchanged(&self) -> Result<()> {
        self.folder.open_files().try_for_each(TensorFile::check_unchanged)
    }

    pub fn model_type(&self) -> Option<&str> {
        self.config.root().get("model_type").text().ok()
    }

    /// The model's own 16-bit type. Some exporters store F16 scales in a BF16 model, so this asks
    /// the configuration and a tensor that is never quantized.
    pub(crate) fn precision(&self, unquantized: Option<&Stored>) -> Precision {
        let stated =
            ["dtype", "torch_dtype"].iter().find_map(|key| self.config.get(key).text().ok());
        match (stated, unquantized.map(|tensor| tensor.dtype)) {
            (_, Some(Dtype::BF16)) => Precision::Bf16,
            (Some("float16"), _) | (None, Some(Dtype::F16)) => Precision::F16,
            _ => Precision::Bf16,
        }
    }
}
