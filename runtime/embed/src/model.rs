use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::engine::Engine;
use crate::engine::constraint::Grammars;
use crate::error::{catching, on_deep_stack};
use crate::file::metadata::Metadata;
use crate::file::{Export, adapters};
use crate::options::{Fields, Loading, Options};
use crate::text::prompts::Encoder;
use crate::{Reply, Result, backend, retrieval};

/// An export in memory. Threads may share it: their replies run as one batch.
///
/// Dropping it frees the weights and the cache, and any open [`Reply`] then ends with an error.
pub struct Model(Arc<Loaded>);

pub(crate) struct Loaded {
    pub metadata: Arc<Metadata>,
    pub encoder: Encoder,
    pub grammars: Grammars,
    pub engine: Engine,
    pub adapters: HashMap<String, usize>,
    info: Value,
}

impl Model {
    pub fn open(path: impl AsRef<Path>, options: Value) -> Result<Self> {
        let asked = Loading::read(Fields::of(options, "the options")?)?;
        let export = Export::open(path.as_ref())?;
        let metadata = export.metadata.clone();
        let (pool, adapters) = adapters::read(&asked.adapters, &export)?;
        // A large tokenizer takes about as long to load as the weights.
        let (encoder, backend) = std::thread::scope(|scope| {
            let encoder = scope.spawn(|| catching(|| Encoder::new(metadata.clone(), &asked)));
            let backend = backend::open(export, &asked, pool);
            (encoder.join().expect("panics are caught"), backend)
        });
        let (encoder, (backend, choice)) = (encoder?, backend?);
        let (mut info, Metadata { precision, task, vocab_size, hidden_size, .. }) = (json!(choice), &*metadata);
        (info["precision"], info["task"], info["context"]) =
            (json!(precision), json!(task), json!(backend.room.context));
        (info["vocab_size"], info["hidden_size"]) = (json!(vocab_size), json!(hidden_size));
        let (engine, grammars) = (Engine::new(backend), Grammars::default());
        Ok(Self(Arc::new(Loaded { metadata, encoder, grammars, engine, adapters, info })))
    }

    /// Checks the request. The model runs as the reply is read.
    pub fn start(&self, request: Value) -> Result<Reply> {
        self.0.check_task("generate")?;
        on_deep_stack(|| Reply::new(self.0.clone(), request))
    }

    /// `name` is info, tokenize, detokenize, embed or rerank.
    pub fn call(&self, name: &str, request: Value) -> Result<Value> {
        let (model, fields) = (&*self.0, Fields::of(request, "the request")?);
        on_deep_stack(|| match name {
            "info" => fields.finish().map(|()| model.info.clone()),
            "tokenize" => Ok(json!({"token_ids": model.tokenize(fields)?})),
            "detokenize" => Ok(json!({"text": model.detokenize(fields)?})),
            "embed" => Ok(json!({"embeddings": retrieval::embed(model, fields)?})),
            "rerank" => Ok(json!({"scores": retrieval::rerank(model, fields)?})),
            _ => bail!("there is no call {name:?}; use info, tokenize, detokenize, embed or rerank"),
        })
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.0.engine.close();
    }
}

impl Loaded {
    pub fn check_task(&self, task: &str) -> Result<()> {
        let own = &self.metadata.task;
        ensure!(own == task, "this model cannot {task}; it was exported to {own}");
        Ok(())
    }

    fn detokenize(&self, mut fields: Fields) -> Result<String> {
        let ids: Vec<Value> =
            fields.take("token_ids", "a list")?.ok_or_else(|| error!("the request needs token_ids"))?;
        let vocabulary = fields.finish().and_then(|()| self.encoder.vocabulary())?;
        Ok(if ids.is_empty() { String::new() } else { vocabulary.decode(&self.encoder.given_ids(&ids)?) })
    }

    /// However long, so that a caller can see what does not fit.
    fn tokenize(&self, mut fields: Fields) -> Result<Vec<u32>> {
        let prompt = fields.prompt()?;
        let mut options = Options::read(fields, &Default::default())?;
        if self.metadata.task == "embed" && prompt.is_string() && !options.raw {
            return retrieval::tokenize(self, &prompt);
        }
        options.raw |= self.metadata.task != "generate";
        Ok(self.encoder.encode(&prompt, &options, usize::MAX)?.ids)
    }
}
