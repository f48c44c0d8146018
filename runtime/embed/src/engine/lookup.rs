//! Guess the next tokens by finding the latest ones earlier in the sequence.

const SHORTEST_MATCH: usize = 4;
const LONGEST_MATCH: usize = 16;

/// Half as many as agree before them, since a longer match is likelier to go on.
pub fn guesses(keys: &[u64]) -> impl Iterator<Item = u32> {
    let agreeing = |end: usize| {
        (1..=LONGEST_MATCH.min(end)).take_while(|back| keys[end - back] == keys[keys.len() - back]).count()
    };
    let (length, source) = (1..keys.len()).map(|end| (agreeing(end), end)).max().unwrap_or_default();
    let count = if length < SHORTEST_MATCH { 0 } else { length / 2 };
    keys[source..].iter().cycle().take(count).map(|&key| key as u32) // a loop runs on into itself
}
