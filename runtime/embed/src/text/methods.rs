//! Python's methods of strings and lists that templates call, where minijinja's `pycompat` lacks them.

use minijinja::value::{ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

type Outcome = Result<Value, Error>;

const WIDEST: usize = 1 << 24; // that a string may be padded to

pub fn call(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Outcome {
    let own = match (value.as_str(), value.kind(), name) {
        (Some(text), ..) => of_string(text, name, arguments)?,
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            Some(value.try_iter()?.position(|item| item == *wanted).ok_or_else(not_found)?.into())
        }
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Some(value.clone()),
        _ => None,
    };
    own.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments), Ok)
}

fn of_string(text: &str, name: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let first = || from_args::<(&str,)>(arguments).map(|(first,)| first);
    let three = |parts: [&str; 3]| parts.into_iter().map(Value::from).collect();
    Ok(Some(match name {
        "removeprefix" => text.strip_prefix(first()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(first()?).unwrap_or(text).into(),
        "partition" => {
            let mark = first()?;
            three(text.split_once(mark).map_or([text, "", ""], |(before, after)| [before, mark, after]))
        }
        "rpartition" => {
            let mark = first()?;
            three(text.rsplit_once(mark).map_or(["", "", text], |(before, after)| [before, mark, after]))
        }
        "rsplit" => rsplit(text, arguments)?,
        "find" | "rfind" => find(text, name == "rfind", arguments)?.map_or((-1).into(), Value::from),
        "index" | "rindex" => find(text, name == "rindex", arguments)?.ok_or_else(not_found)?.into(),
        "ljust" | "rjust" | "center" | "zfill" => padded(text, name, arguments)?.into(),
        "isdecimal" => pattern!(r"^\d+$").is_match(text).into(),
        _ => return Ok(None),
    }))
}

fn rsplit(text: &str, arguments: &[Value]) -> Outcome {
    let (mark, most): (Option<&str>, Option<i64>) = from_args(arguments)?;
    let most = most.and_then(|most| usize::try_from(most).ok()).unwrap_or(usize::MAX - 1);
    let mut parts = Vec::new();
    if let Some(mark) = mark {
        parts.extend(text.rsplitn(most + 1, mark));
    } else {
        let mut rest = text.trim_end();
        while let Some((before, word)) = rest.rsplit_once(char::is_whitespace).filter(|_| parts.len() < most) {
            parts.push(word);
            rest = before.trim_end();
        }
        parts.extend((!rest.is_empty()).then_some(rest));
    }
    Ok(parts.into_iter().rev().map(Value::from).collect())
}

/// Python counts in characters, and from the end if a bound is negative.
fn find(text: &str, from_the_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<i64>, Option<i64>) = from_args(arguments)?;
    let length = text.chars().count() as i64;
    let place = |bound: i64| (if bound < 0 { (bound + length).max(0) } else { bound }) as usize;
    let offset = |place: usize| text.char_indices().nth(place).map_or(text.len(), |(offset, _)| offset);
    let (start, end) = (place(start.unwrap_or(0)), place(end.unwrap_or(length).min(length)));
    let Some(part) = (start <= end).then(|| &text[offset(start)..offset(end)]) else { return Ok(None) };
    let found = if from_the_end { part.rfind(wanted) } else { part.find(wanted) };
    Ok(found.map(|at| start + part[..at].chars().count()))
}

fn padded(text: &str, name: &str, arguments: &[Value]) -> Result<String, Error> {
    let (width, filler): (usize, Option<&str>) = from_args(arguments)?;
    if width > WIDEST || filler.is_some_and(|filler| filler.chars().count() != 1) {
        return Err(Error::new(ErrorKind::InvalidOperation, "it pads with too many characters"));
    }
    let missing = width.saturating_sub(text.chars().count());
    if name == "zfill" {
        let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
        return Ok(format!("{sign}{}{digits}", "0".repeat(missing)));
    }
    let before = match name {
        "ljust" => 0,
        "rjust" => missing,
        _ => missing / 2 + (missing & width & 1),
    };
    let filler = filler.unwrap_or(" ");
    Ok(format!("{}{text}{}", filler.repeat(before), filler.repeat(missing - before)))
}

fn not_found() -> Error {
    Error::new(ErrorKind::InvalidOperation, "what index looks for is not there")
}
