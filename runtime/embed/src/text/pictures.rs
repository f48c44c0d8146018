//! From what a message gives for an image to its pixels, within Python's limits.

use std::io::{Cursor, Read};

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, RgbImage};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;

use crate::{Error, Result};

const MAX_BYTES: usize = 1 << 25;
const MAX_PIXELS: usize = 1 << 26;
const MAX_ASPECT: usize = 200;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A file, and the size to show it at.
#[derive(Clone)]
pub struct Picture {
    pub label: String,
    pub bytes: std::sync::Arc<[u8]>,
    pub digest: [u8; 32], // of both
    pub size: [usize; 2], // in tokens: rows and columns
    pub side: usize,      // of a token, in pixels
}

impl Picture {
    pub fn tokens(&self) -> usize {
        self.size[0] * self.size[1]
    }

    /// Upright, and on white where it is transparent.
    pub fn decode(&self) -> Result<RgbImage> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(()); // a file of a megabyte can take hundreds
        let (_turn, label) = (ONE_AT_A_TIME.lock(), &self.label);
        ensure!(!is_cut_jpeg(&self.bytes), "{label} is cut short or damaged");
        let mut decoder = decoder(&self.bytes, label)?;
        let orientation = orientation(&mut decoder, &self.bytes);
        let mut image = DynamicImage::from_decoder(decoder).map_err(|cause| unreadable(cause, label))?;
        image.apply_orientation(orientation);
        let (width, height, color) = (image.width(), image.height(), image.color());
        let pixels = match color.bytes_per_pixel() / color.channel_count() {
            1 if !color.has_alpha() => return Ok(image.into_rgb8()),
            1 => image.into_rgba8().into_raw(),
            2 => image.into_rgba16().iter().map(|deep| (deep >> 8) as u8).collect(),
            _ => bail!("{label} has floating-point pixels, of no known range; save it in 8 or 16 bits"),
        };
        let over_white = |level: u8, alpha: u8| 255 - ((u32::from(255 - level) * u32::from(alpha) + 127) / 255) as u8;
        let flat = pixels.as_chunks().0.iter().flat_map(|&[r, g, b, a]| [r, g, b].map(|level| over_white(level, a)));
        Ok(RgbImage::from_raw(width, height, flat.collect()).expect("three for each pixel"))
    }
}

pub fn bytes_of(source: &str, label: &str, opens_paths: bool) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(start) = pattern!("(?i)^data:[^,]{0,200};base64,").find(source) {
        // Clients also wrap its lines, escape it, use the alphabet for URLs, and leave out the padding.
        let digits = percent_decode_str(&source[start.end()..]).filter(|byte| !byte.is_ascii_whitespace());
        let digits: Vec<_> = digits
            .map(|byte| {
                if byte == b'-' {
                    b'+'
                } else if byte == b'_' {
                    b'/'
                } else {
                    byte
                }
            })
            .collect();
        bytes =
            BASE64.decode(digits).map_err(|cause| error!("{label} is not valid base64, or is cut short: {cause}"))?;
    } else {
        ensure!(opens_paths, "{label} must be base64, in a data URL; no URL is fetched and no path is opened");
        let is_url = pattern!("(?i)^(https?|ftp|data):").is_match(source);
        ensure!(!is_url, "{label} must be a path or a base64 data URL; no URL is fetched");
        let path: std::path::PathBuf = match source.strip_prefix("file://") {
            Some(path) if std::path::Path::new(path).exists() => path.into(),
            Some(path) => {
                pattern!("^/([A-Za-z]:)").replace(&percent_decode_str(path).decode_utf8_lossy(), "$1").as_ref().into()
            }
            None => source
                .strip_prefix("~/")
                .zip(std::env::home_dir())
                .map_or(source.into(), |(rest, home)| home.join(rest)),
        };
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        read.map_err(|cause| error!("{source:.200}: {cause}"))?;
    }
    ensure!(bytes.len() <= MAX_BYTES, "{label} is larger than the limit of {MAX_BYTES} bytes");
    Ok(bytes)
}

/// Its height and width when it is upright, from its header alone.
pub fn measure(bytes: &[u8], label: &str) -> Result<[usize; 2]> {
    let mut decoder = decoder(bytes, label)?;
    let [width, height] = <[u32; 2]>::from(decoder.dimensions()).map(|side| side as usize);
    ensure!(
        width * height <= MAX_PIXELS,
        "{label} has {width} x {height} pixels, and the limit is {MAX_PIXELS} in all"
    );
    let is_in_shape = (1..=MAX_ASPECT * width.min(height)).contains(&width.max(height));
    ensure!(is_in_shape, "{label} is {width} x {height}; a side may be at most {MAX_ASPECT} times the other");
    Ok(if orientation(&mut decoder, bytes).to_exif() > 4 { [width, height] } else { [height, width] })
}

/// As Pillow finds it. The decoder misses a PNG's EXIF if that follows the pixels, and does not look in XMP.
fn orientation(decoder: &mut impl ImageDecoder, bytes: &[u8]) -> Orientation {
    let late =
        bytes.starts_with(b"\x89PNG").then(|| bytes.windows(6).rposition(|six| six == b"eXIfMM" || six == b"eXIfII"));
    let exif = decoder.exif_metadata().ok().flatten().or_else(|| Some(bytes[late?? + 4..].into()));
    let xmp = String::from_utf8_lossy(&decoder.xmp_metadata().ok().flatten().unwrap_or_default()).into_owned();
    let in_xmp =
        || Orientation::from_exif(pattern!(r#"tiff:Orientation(?:="|>)(\d)"#).captures(&xmp)?[1].parse().ok()?);
    let stated = exif.and_then(|exif| Orientation::from_exif_chunk(&exif)).or_else(in_xmp);
    stated.or(decoder.orientation().ok()).unwrap_or(Orientation::NoTransforms)
}

fn decoder(bytes: &[u8], label: &str) -> Result<impl ImageDecoder> {
    let reader = ImageReader::new(Cursor::new(bytes)).with_guessed_format().expect("it reads from memory");
    reader.into_decoder().map_err(|cause| unreadable(cause, label))
}

fn unreadable(cause: ImageError, label: &str) -> Error {
    match cause {
        ImageError::Unsupported(cause) => {
            error!("{label} is not a JPEG, PNG, WebP, GIF, BMP or TIFF that can be read: {cause}")
        }
        _ => error!("{label} is cut short or damaged: {cause}"),
    }
}

/// The decoder would fill the rest with grey. The segments before the first scan may hold a whole thumbnail.
fn is_cut_jpeg(bytes: &[u8]) -> bool {
    let Some(mut rest) = bytes.strip_prefix(b"\xff\xd8") else { return false };
    while let [0xff, 0xc0..=0xd9 | 0xdb..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).any(|pair| pair == b"\xff\xd9")
}
