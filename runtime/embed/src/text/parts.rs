//! The parts of a message's content. A typed client sends every field, so a part is known by those that hold something.

use serde_json::{Value, json};

use super::json::{Object, as_text, is_true};
use crate::Result;

const NOT_CONTENT: &str = "content must be text, or a list of text parts and images";
const TEXT_TYPES: [&str; 5] = ["", "text", "input_text", "output_text", "refusal"];
const IMAGE_TYPES: [&str; 4] = ["image", "image_url", "image_pil", "input_image"];
const IMAGE_KEYS: [&str; 6] = ["image", "image_url", "image_pil", "url", "path", "source"];
const IMAGE_SIZES: [&str; 4] = ["min_pixels", "max_pixels", "resized_height", "resized_width"];
const UNREADABLE_KEYS: [&str; 8] =
    ["video", "video_url", "audio", "audio_url", "input_audio", "file", "image_embeds", "audio_embeds"];

#[derive(Default)]
pub struct Content {
    pub parts: Vec<Value>, // of text, and images with their source under `image`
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
        Value::String(text) => content.parts.push(text_part(text)),
        Value::Array(parts) => parts.iter().try_for_each(|part| add_part(&mut content, part, may_leave_out))?,
        _ => bail!("{NOT_CONTENT}"),
    }
    Ok(content)
}

pub fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// What the model reads in place of something that it cannot be shown.
pub fn left_out(what: &str, why: &str) -> Value {
    text_part(&format!("[{what} was left out here, because {why}.]"))
}

/// A string, unless there are images. Neighbouring texts become one, or a control token could be typed in halves.
pub fn settled(parts: &[Value]) -> Value {
    let text = |run: &[Value]| String::from_iter(run.iter().filter_map(|part| part["text"].as_str()));
    let is_text = |part: &Value| part["type"] == "text";
    let runs = parts.chunk_by(|a, b| is_text(a) && is_text(b));
    let merged = runs.map(|run| if is_text(&run[0]) { text_part(&text(run)) } else { run[0].clone() });
    if parts.iter().all(is_text) { text(parts).into() } else { merged.collect() }
}

fn add_part(content: &mut Content, part: &Value, may_leave_out: bool) -> Result<()> {
    let kind = if is_given(&part["type"]) { as_text(&part["type"]) } else { String::new() };
    let (is_text, is_image) = (TEXT_TYPES.contains(&kind.as_str()), IMAGE_TYPES.contains(&kind.as_str()));
    let text = part.as_str().map_or_else(|| text_under(part, &["text", "refusal"]), Ok)?;
    let unreadable = |kind: &str| {
        let kind = pattern!(r"\W").replace_all(kind, "");
        ensure!(may_leave_out, "{:.40} is not supported; {NOT_CONTENT}", kind.trim_end_matches("_url"));
        Ok(left_out(&format!("Content of type {kind:.40}"), "it cannot be read"))
    };
    if let Some(key) = UNREADABLE_KEYS.iter().find(|&&key| is_given(&part[key])) {
        content.parts.push(unreadable(key)?);
    } else if ["thinking", "reasoning"].contains(&kind.as_str()) {
        content.reasoning += text_under(part, &["thinking", "reasoning", "text"])?;
    } else if let Some(source) = image_source(part).filter(|_| is_image || is_text) {
        ensure!(text.is_empty(), "a part has both text and an image; send each as a part of its own");
        let image = [("type".into(), "image".into()), ("image".into(), source)];
        content.parts.push(image_sizes(part)?.into_iter().chain(image).collect());
    } else if is_image {
        bail!("content must be text parts and images, and this {kind} has no data; no file is kept");
    } else if !text.is_empty() || is_text && [part, &part["text"], &part["refusal"]].iter().any(|x| x.is_string()) {
        content.parts.push(text_part(text));
    } else {
        ensure!(!is_text, "{NOT_CONTENT}");
        content.parts.push(unreadable(&kind)?);
    }
    Ok(())
}

fn image_source(part: &Value) -> Option<Value> {
    let encoded = if part["source"]["type"] == "base64" { &part["source"]["data"] } else { &part["base64"] };
    if let Some(data) = encoded.as_str().filter(|data| !data.is_empty()) {
        return Some(if data.starts_with("data:") { data.into() } else { format!("data:;base64,{data}").into() });
    }
    let sources = IMAGE_KEYS.iter().map(|&key| if part[key].is_object() { &part[key]["url"] } else { &part[key] });
    sources.into_iter().find(|source| is_given(source)).cloned()
}

/// Clients put them in the part, or inside its image_url.
fn image_sizes(part: &Value) -> Result<Object> {
    let given = |name: &str| [&part[name], &part["image_url"][name]].into_iter().find(|value| is_true(value));
    let sizes: Object = IMAGE_SIZES.iter().filter_map(|&name| Some((name.into(), given(name)?.clone()))).collect();
    for (name, size) in &sizes {
        let is_whole = size.as_f64().is_some_and(|size| size.fract() == 0.0 && 0.0 < size && size < 2_f64.powi(40));
        ensure!(is_whole, "an image's {name} must be a whole number above 0");
    }
    let [least, most, height, width] = IMAGE_SIZES.map(|name| given(name).and_then(Value::as_f64));
    ensure!(height.is_some() == width.is_some(), "an image's resized_height and resized_width go together; give both");
    ensure!(most.is_none() || least <= most, "an image's min_pixels is above its max_pixels");
    let is_low = sizes.is_empty() && given("detail").is_some_and(|detail| detail == "low");
    Ok(if is_low { Object::from_iter([("max_pixels".into(), json!(512 * 512))]) } else { sizes })
}

fn text_under<'a>(part: &'a Value, keys: &[&str]) -> Result<&'a str> {
    let found = keys.iter().map(|&key| &part[key]).find(|value| is_given(value));
    found.map_or(Some(""), Value::as_str).ok_or_else(|| error!("{NOT_CONTENT}"))
}
