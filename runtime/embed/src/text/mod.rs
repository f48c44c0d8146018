//! Prompts to token ids, and token ids to events. Each file follows its namesake in Python's `qwen_runtime.text`,
//! and the cases in `tests/cases` hold the two together.

pub mod calls;
pub mod grammar;
pub mod inputs;
pub mod json;
pub mod parser;
pub mod pictures;
pub mod prompts;
pub mod schema;
pub mod shortening;
pub mod transcript;
pub mod vocabulary;

mod call_grammar;
mod images;
mod messages;
mod methods;
mod parts;
mod template;
mod xml_arguments;
