//! Chat, embed and rerank with a qwen-onnx export. `docs/reference/library.md` lists its options and requests.

#[macro_use]
mod error;

mod backend;
mod engine;
mod ffi;
mod file;
mod generation;
mod model;
mod options;
mod reply;
mod retrieval;
mod text;

#[cfg(test)]
mod tests;

pub use error::{Error, ErrorKind, Result};
pub use model::Model;
pub use reply::{Canceller, Event, Finish, Progress, Reply};
pub use serde_json::{Value, json};
pub use text::calls::ToolCall;
