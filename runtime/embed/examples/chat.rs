//! cargo run --release --example chat MODEL.onnx "Why is the sky blue?"
use qwen_onnx::{Event, Model, json};

fn main() -> qwen_onnx::Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let model = Model::open(&arguments[1], json!({}))?;
    for event in model.start(json!({"prompt": arguments[2]}))? {
        if let Event::Content(text) = event? {
            print!("{text}");
        }
    }
    Ok(())
}
