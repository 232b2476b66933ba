//! Where a model folder keeps its settings.

use std::path::Path;

use crate::{
    Result,
    json::{Document, Node},
};

#[derive(Debug)]
pub(crate) struct Config {
    main: Document,
    modelopt: Option<Document>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let modelopt = folder.join("hf_quant_config.json");
        Ok(Self {
            main: Document::read(&folder.join("config.json"))?,
            modelopt: modelopt.exists().then(|| Document::read(&modelopt)).transpose()?,
        })
    }

    /// The top level of `config.json`.
    pub fn root(&self) -> Node<'_> {
        self.main.root()
    }

    /// A setting of the language model, which vision-language models keep in `text_config`.
    pub fn get(&self, key: &str) -> Node<'_> {
        let nested = self.root().get("text_config").get(key);
        nested.present().unwrap_or_else(|| self.root().get(key))
    }

    /// The contents of `hf_quant_config.json`.
    pub fn modelopt_file(&self) -> Option<Node<'_>> {
        self.modelopt.as_ref().map(Document::root)
    }
}
