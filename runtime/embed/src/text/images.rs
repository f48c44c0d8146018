//! The images in a conversation: which of them the model sees, and at what size.

use parking_lot::Mutex;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::messages::newest_question;
use super::parts::left_out;
use super::pictures::{Picture, bytes_of, measure};
use crate::Result;
use crate::file::metadata::Vision;

const MAX_IMAGES: usize = 32;
const DROPPED_TOGETHER: usize = 8; // a drop changes the prompt from there on, and so loses the cache
const FEWEST_TOKENS: usize = 4; // of an image whose size is given
const REMEMBERED: usize = 1024;

pub struct ImageReader {
    pub vision: Vision,
    pub tokens: usize,
    pub opens_paths: bool,
    pub decoded: Mutex<Vec<[u8; 32]>>, // each turn sends all images again
}

impl ImageReader {
    fn read(&self, part: &Value, label: String) -> Result<Picture> {
        let source = part["image"].as_str().ok_or_else(|| error!("{label} must be a path or a data URL"))?;
        let bytes = bytes_of(source, &label, self.opens_paths)?;
        let size = self.size(part, measure(&bytes, &label)?).map_err(|cause| cause.about(&label))?;
        let digest = Sha256::new().chain_update(format!("{size:?}")).chain_update(&bytes).finalize().into();
        Ok(Picture { label, bytes: bytes.into(), digest, size, side: self.vision.token_side })
    }

    /// In tokens, as Qwen's processor rounds it. A part may ask for any size within the limit.
    fn size(&self, part: &Value, own: [usize; 2]) -> Result<[usize; 2]> {
        let (given, side) = (|name: &str| part[name].as_f64(), self.vision.token_side as f64);
        let limit = (self.vision.max_pixels as f64).min(self.tokens as f64 * side * side);
        let shape = given("resized_height").zip(given("resized_width")).map(<[f64; 2]>::from);
        let wanted = shape.map(|[height, width]| height * width).or(given("min_pixels"));
        let name = if shape.is_some() { "resized_height and resized_width ask" } else { "min_pixels asks" };
        if let Some(wanted) = wanted.filter(|&wanted| wanted > limit) {
            bail!("its {name} for {wanted} pixels, and image_tokens allows {limit}");
        }
        let (least, most) = match (shape, given("max_pixels").unwrap_or(limit).min(limit)) {
            (Some(_), _) => (FEWEST_TOKENS as f64 * side * side, 2.0 * limit), // rounding may take it past the limit
            (None, most) => (wanted.unwrap_or(most.min(self.vision.min_pixels as f64)), most),
        };
        let sides = shape.unwrap_or(own.map(|length| length as f64));
        let (area, rounded) = (sides[0] * sides[1], sides.map(|length| (length / side).round_ties_even()));
        let tokens = match rounded[0] * rounded[1] * side * side {
            new if new > most => sides.map(|length| (length / (area / most).sqrt() / side).floor().max(1.0)),
            new if new < least => sides.map(|length| (length * (least / area).sqrt() / side).ceil()),
            _ => rounded,
        };
        Ok(tokens.map(|count| count as usize))
    }

    fn check_whole(&self, picture: &Picture) -> Result<()> {
        if !self.decoded.lock().contains(&picture.digest) {
            picture.decode()?;
            let mut decoded = self.decoded.lock();
            decoded.truncate(REMEMBERED);
            decoded.insert(0, picture.digest);
        }
        Ok(())
    }
}

/// Only the newest question's image can be refused; any other gives way to a note.
pub struct Shown {
    pub picture: Picture,
    place: [usize; 2], // its message, and its part
    is_past: bool,
}

/// Takes them out of the messages, and leaves what a template expects. Only their headers are read.
pub fn take_images(messages: &mut [Value], reader: Option<&ImageReader>) -> Result<Vec<Shown>> {
    let (asked, mut places, mut shown) = (newest_question(messages), Vec::new(), Vec::new());
    for (index, message) in messages.iter().enumerate() {
        let parts = message["content"].as_array().into_iter().flatten().enumerate();
        places.extend(parts.filter(|(_, part)| part["type"] == "image").map(|(number, _)| [index, number]));
    }
    let new = places.iter().filter(|[index, _]| Some(*index) == asked).count();
    ensure!(new <= MAX_IMAGES || reader.is_none(), "there are {new} images, and the limit is {MAX_IMAGES}");
    let over = places.len().saturating_sub(MAX_IMAGES).next_multiple_of(DROPPED_TOGETHER);
    for (number, place) in places.into_iter().enumerate() {
        let (part, is_past) = (&mut messages[place[0]]["content"][place[1]], Some(place[0]) != asked);
        *part = match reader {
            None if is_past => left_out("An image", "this model cannot see images"),
            None => bail!("this model takes no images; Qwen3.5 and Qwen3-VL do, if exported with --images"),
            Some(_) if is_past && number < over => left_out("An image", "there are too many later ones"),
            Some(reader) => match reader.read(part, format!("image {}", number + 1)) {
                Err(_) if is_past => unread(),
                picture => {
                    shown.push(Shown { picture: picture?, place, is_past });
                    json!({"type": "image"})
                }
            },
        };
    }
    Ok(shown)
}

/// False if one has turned out to be damaged, and so has changed the messages.
pub fn are_whole(shown: &mut Vec<Shown>, messages: &mut [Value], reader: &ImageReader) -> Result<bool> {
    let failure = shown.iter().enumerate().find_map(|(n, image)| Some((n, reader.check_whole(&image.picture).err()?)));
    let Some((index, error)) = failure else { return Ok(true) };
    let Shown { place, is_past, .. } = shown.remove(index);
    messages[place[0]]["content"][place[1]] = unread();
    if is_past { Ok(false) } else { Err(error) }
}

fn unread() -> Value {
    left_out("An image", "it could not be read")
}
