//! The parts of a message's content. A typed client sends every field, so a part is known by those that hold something.

use serde_json::Value;

use super::json::{as_text, is_true};
use crate::Result;

const NOT_CONTENT: &str = "content must be text, or a list of text parts";
const TEXT_TYPES: [&str; 5] = ["", "text", "input_text", "output_text", "refusal"];
const IMAGE_TYPES: [&str; 4] = ["image", "image_url", "image_pil", "input_image"];
const IMAGE_KEYS: [&str; 6] = ["image", "image_url", "url", "path", "base64", "source"];
const UNREADABLE_KEYS: [&str; 8] =
    ["video", "video_url", "audio", "audio_url", "input_audio", "file", "image_embeds", "audio_embeds"];

#[derive(Default)]
pub struct Content {
    pub text: String,
    pub reasoning: String,
}

/// False for null, and for a struct that was left at its zero value.
pub fn is_given(value: &Value) -> bool {
    value.as_object().map_or_else(|| is_true(value), |fields| fields.values().any(is_given))
}

/// With `may_leave_out`, the model reads a note in place of what it cannot be shown.
pub fn read_content(given: &Value, may_leave_out: bool) -> Result<Content> {
    let mut content = Content::default();
    match given {
        Value::String(text) => content.text += text,
        Value::Array(parts) => parts.iter().try_for_each(|part| add_part(&mut content, part, may_leave_out))?,
        _ => bail!("{NOT_CONTENT}"),
    }
    Ok(content)
}

fn add_part(content: &mut Content, part: &Value, may_leave_out: bool) -> Result<()> {
    if let Some(text) = part.as_str() {
        content.text += text;
        return Ok(());
    }
    let kind = if is_given(&part["type"]) { as_text(&part["type"]) } else { String::new() };
    let (is_text, is_image) = (TEXT_TYPES.contains(&kind.as_str()), IMAGE_TYPES.contains(&kind.as_str()));
    let has_source = IMAGE_KEYS.iter().any(|&key| is_given(part[key].get("url").unwrap_or(&part[key])));
    let text = text_under(part, &["text", "refusal"])?;
    let unreadable = |kind: &str| {
        let kind = pattern!(r"\W").replace_all(kind, "");
        ensure!(may_leave_out, "{:.40} is not supported; {NOT_CONTENT}", kind.trim_end_matches("_url"));
        Ok(format!("[Content of type {kind:.40} was left out here, because it cannot be read.]"))
    };
    if let Some(key) = UNREADABLE_KEYS.iter().find(|&&key| is_given(&part[key])) {
        content.text += &unreadable(key)?;
    } else if ["thinking", "reasoning"].contains(&kind.as_str()) {
        content.reasoning += text_under(part, &["thinking", "reasoning", "text"])?;
    } else if is_image || (is_text && has_source) {
        ensure!(may_leave_out, "images are not supported by this library");
        content.text += "[An image was left out here, because this model cannot see images.]";
    } else if !text.is_empty() || (is_text && (part["text"].is_string() || part["refusal"].is_string())) {
        content.text += text;
    } else {
        ensure!(!is_text, "{NOT_CONTENT}");
        content.text += &unreadable(&kind)?;
    }
    Ok(())
}

fn text_under<'a>(part: &'a Value, keys: &[&str]) -> Result<&'a str> {
    let found = keys.iter().map(|&key| &part[key]).find(|value| is_given(value));
    found.map_or(Some(""), Value::as_str).ok_or_else(|| error!("{NOT_CONTENT}"))
}
