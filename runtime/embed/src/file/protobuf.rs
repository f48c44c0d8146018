//! Protobuf's wire format, as far as ONNX files need it. A library would load a whole file, weights and all.

#[derive(Clone, Copy)]
enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// A message's fields by number, without its floats.
#[derive(Default)]
pub struct Message<'a>(Vec<(u64, Field<'a>)>);

impl<'a> Message<'a> {
    pub fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let tag = varint(&mut rest).filter(|&tag| tag != 0)?;
            match tag & 7 {
                0 => fields.push((tag >> 3, Field::Number(varint(&mut rest)?))),
                2 => {
                    let length = usize::try_from(varint(&mut rest)?).ok()?;
                    fields.push((tag >> 3, Field::Bytes(rest.split_off(..length)?)));
                }
                5 => rest = rest.get(4..)?,
                _ => return None,
            }
        }
        Some(Self(fields))
    }

    pub fn all(&self, number: u64) -> impl Iterator<Item = &'a [u8]> {
        self.0.iter().filter_map(move |field| match *field {
            (own, Field::Bytes(bytes)) if own == number => Some(bytes),
            _ => None,
        })
    }

    pub fn first(&self, number: u64) -> Option<&'a [u8]> {
        self.all(number).next()
    }

    pub fn text(&self, number: u64) -> Option<&'a str> {
        std::str::from_utf8(self.first(number).unwrap_or_default()).ok()
    }

    /// Written again, with one field in place of all of that number.
    pub fn replacing(&self, number: u64, bytes: &[u8]) -> Vec<u8> {
        let others = self.0.iter().filter(|(own, _)| *own != number).flat_map(|&(own, field)| match field {
            Field::Number(value) => number_field(own, value),
            Field::Bytes(bytes) => bytes_field(own, bytes),
        });
        others.chain(bytes_field(number, bytes)).collect()
    }
}

pub fn number_field(number: u64, value: u64) -> Vec<u8> {
    [encoded(number << 3), encoded(value)].concat()
}

pub fn bytes_field(number: u64, bytes: &[u8]) -> Vec<u8> {
    [&encoded(number << 3 | 2), &encoded(bytes.len() as u64), bytes].concat()
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

fn encoded(value: u64) -> Vec<u8> {
    if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], encoded(value >> 7)].concat() }
}
