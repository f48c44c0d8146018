//! Embeddings and relevance scores.

use serde_json::Value;

use crate::Result;
use crate::backend::Row;
use crate::engine::{AFTER_QUESTION, Job, Reader, Seat, common_prefix};
use crate::model::Loaded;
use crate::options::Fields;
use crate::text::inputs::Inputs;

pub fn embed(model: &Loaded, mut fields: Fields) -> Result<Vec<Vec<f32>>> {
    model.check_task("embed")?;
    let (metadata, texts) = (&model.metadata, listed(&mut fields, "texts")?);
    let (instruction, prompt_name) = (fields.text("instruction")?, fields.text("prompt_name")?);
    let saved = if metadata.dimensions > 0 { metadata.dimensions } else { metadata.hidden_size };
    let dimensions = fields.count("dimensions", 1..=metadata.hidden_size)?.unwrap_or(saved);
    let encoded = inputs(model, fields)?.texts(&texts, instruction.as_deref(), prompt_name.as_deref())?;
    let unit = |mut sum: Vec<f64>| {
        sum.truncate(dimensions);
        let length = sum.iter().map(|x| x * x).sum::<f64>().sqrt();
        sum.iter().map(|x| if length > 0.0 { (x / length) as f32 } else { 0.0 }).collect()
    };
    Ok(summed_rows(model, &encoded, metadata.pooling == "mean")?.into_iter().map(unit).collect())
}

pub fn rerank(model: &Loaded, mut fields: Fields) -> Result<Vec<f64>> {
    model.check_task("rerank")?;
    let query = fields.text("query")?.ok_or_else(|| error!("the request needs a query"))?;
    let (documents, instruction) = (listed(&mut fields, "documents")?, fields.text("instruction")?);
    let encoded = inputs(model, fields)?.pairs(&query, &documents, instruction.as_deref())?;
    let score = |logit: f64| if model.metadata.activation == "none" { logit } else { 1.0 / (1.0 + (-logit).exp()) };
    Ok(summed_rows(model, &encoded, false)?.iter().map(|row| score(row[0])).collect())
}

pub fn tokenize(model: &Loaded, text: &Value) -> Result<Vec<u32>> {
    Ok(Inputs::new(&model.encoder, usize::MAX, true)?.texts(std::slice::from_ref(text), None, None)?.remove(0))
}

/// Takes the last of the fields.
fn inputs(model: &Loaded, mut fields: Fields) -> Result<Inputs<'_>> {
    let truncate = fields.take("truncate", "true or false")?.unwrap_or(false);
    fields.finish()?;
    Inputs::new(&model.encoder, model.engine.context, truncate)
}

/// One string stands for a list of one.
fn listed(fields: &mut Fields, name: &str) -> Result<Vec<Value>> {
    match fields.value(name) {
        Some(Value::Array(items)) => Ok(items),
        Some(text @ Value::String(_)) => Ok(vec![text]),
        _ => bail!("{name} must be a string or a list"),
    }
}

/// For each text, the model's output at its last position, or summed over all of them.
fn summed_rows(model: &Loaded, texts: &[Vec<u32>], all: bool) -> Result<Vec<Vec<f64>>> {
    let shared = texts.windows(2).map(|pair| common_prefix(&pair[0], &pair[1]).min(pair[0].len() - 1)).min();
    let sum_of = |tokens: &Vec<u32>| {
        let (keys, first_row) = (tokens.iter().map(|&id| id.into()).collect(), if all { 0 } else { tokens.len() - 1 });
        let mut job = Job { keys, first_row, ..Job::default() };
        job.marks[AFTER_QUESTION] = shared.unwrap_or(0);
        let seat = Seat::new(job, Sum(vec![0.0; model.metadata.output_size()]));
        model.engine.wait(seat.clone())?;
        Ok(std::mem::take(&mut seat.lock().reader.0))
    };
    texts.iter().map(sum_of).collect()
}

struct Sum(Vec<f64>);

impl Reader for Sum {
    fn take(&mut self, row: Row) -> Result<Option<u32>> {
        self.0.iter_mut().zip(row.logits).for_each(|(total, value)| *total += f64::from(*value));
        Ok(None)
    }
}
