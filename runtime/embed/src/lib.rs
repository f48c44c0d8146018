//! Chat, embed and rerank with a qwen-onnx export. Options and requests are JSON: `docs/library.md` lists them.
//!
//! ```no_run
//! use qwen_onnx::{Event, Model, json};
//!
//! let model = Model::open("out.onnx", json!({}))?;
//! for event in model.start(json!({"prompt": "Hello"}))? {
//!     if let Event::Content(text) = event? {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), qwen_onnx::Error>(())
//! ```

#[macro_use]
mod error;

mod backend;
mod engine;
mod ffi;
mod file;
mod model;
mod options;
mod reply;
mod retrieval;
mod text;

#[cfg(test)]
mod tests;

pub use error::{Error, Result};
pub use model::Model;
pub use reply::{Canceller, Event, Finish, Reply};
pub use serde_json::{Value, json};
pub use text::calls::ToolCall;
