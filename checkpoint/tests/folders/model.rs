//! A scratch copy of a fixture.

use std::{collections::BTreeMap, fs, path::PathBuf};

use nibble_moe_checkpoint::{Checkpoint, Data, Experts};
use nibble_moe_codegen::Error;
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

pub const KIMI: &str = "ct_int4_kimi_k2";
pub const GLM: &str = "ct_nvfp4_glm5";
pub const QWEN: &str = "modelopt_nvfp4_qwen3";
pub const NEMOTRON: &str = "modelopt_nvfp4_nemotron_h";
pub const SHARDED: &str = "modelopt_w4a16_mixed_qwen35";
pub const GPT_OSS: &str = "mxfp4_gpt_oss";
pub const V4: &str = "mxfp4_deepseek_v4";

pub type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

pub struct Model(TempDir);

impl Model {
    pub fn copy(fixture: &str) -> Self {
        let model = Self(TempDir::new().unwrap());
        for entry in fs::read_dir(format!("../tests/fixtures/{fixture}")).unwrap() {
            let entry = entry.unwrap();
            fs::copy(entry.path(), model.0.path().join(entry.file_name())).unwrap();
        }
        model
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.0.path().join(file)
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub fn bytes(self, file: &str, edit: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Self {
        fs::write(self.path(file), edit(fs::read(self.path(file)).unwrap())).unwrap();
        self
    }

    pub fn text(self, file: &str, edit: impl FnOnce(String) -> String) -> Self {
        self.bytes(file, |bytes| edit(String::from_utf8(bytes).unwrap()).into())
    }

    pub fn json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.text(file, |text| {
            let mut value = text.parse().unwrap();
            edit(&mut value);
            value.to_string()
        })
    }

    /// Sets a dotted key of `config.json`.
    pub fn set(self, key: &str, value: impl Into<Value>) -> Self {
        self.json("config.json", |root| {
            *key.split('.').fold(root, |node, part| &mut node[part]) = value.into();
        })
    }

    pub fn tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        self.bytes("model.safetensors", |bytes| {
            let mut tensors: Tensors = (SafeTensors::deserialize(&bytes).unwrap().iter())
                .map(|(name, t)| (name.into(), (t.dtype(), t.shape().into(), t.data().into())))
                .collect();
            edit(&mut tensors);
            let views = tensors.iter().map(|(name, (dtype, shape, data))| {
                (name, TensorView::new(*dtype, shape.clone(), data).unwrap())
            });
            safetensors::serialize(views, None).unwrap()
        })
    }

    /// Adds or replaces a tensor of zeros.
    pub fn zeros(self, name: &str, dtype: Dtype, shape: &[usize]) -> Self {
        let data = vec![0; shape.iter().product::<usize>() * dtype.bitsize() / 8];
        self.tensors(|tensors| drop(tensors.insert(name.into(), (dtype, shape.into(), data))))
    }

    pub fn open(&self) -> Result<Checkpoint, Error> {
        Checkpoint::open(self.0.path())
    }

    pub fn first_block(&self) -> Result<Experts, Error> {
        let checkpoint = self.open()?;
        checkpoint.experts(&checkpoint.blocks()[0])
    }

    /// The first block's declaration, after checking that its tensors are those that it calls for.
    #[track_caller]
    pub fn declaration(&self) -> String {
        let experts = self.first_block().unwrap();
        let wanted = experts.spec.tensors(&experts.shape).unwrap();
        assert_eq!(wanted.len(), experts.tensors.len());
        for (wanted, given) in wanted.iter().zip(&experts.tensors) {
            assert_eq!(wanted.name(), given.name);
            assert!(wanted.accepts(given.dtype, &given.shape), "{}", given.name);
        }
        experts.declaration
    }

    #[track_caller]
    pub fn reads_like(&self, fixture: &str) {
        let contents = |model: &Self| {
            let experts = model.first_block().unwrap();
            let data = experts.tensors.into_iter().map(|tensor| match tensor.data {
                Data::Whole(bytes) => bytes.to_vec(),
                Data::PerExpert(pieces) => pieces.concat(),
            });
            (model.declaration(), experts.shape, data.collect::<Vec<_>>())
        };
        assert!(contents(self) == contents(&Self::copy(fixture)), "{}", self.declaration());
    }

    #[track_caller]
    pub fn fails_with(&self, parts: &[&str]) {
        let message =
            self.first_block().map(|experts| experts.declaration).unwrap_err().to_string();
        for part in parts {
            assert!(message.contains(part), "`{part}` is not in: {message}");
        }
    }
}
