//! Make a conversation fit by leaving out its oldest turns.

use serde_json::Value;

use super::prompts::Encoder;
use crate::ErrorKind::ContextFull;
use crate::options::Options;

/// Gives how many messages it removed. A turn begins with a question. The last stays, and so does a system prompt.
///
/// What is left after a drop has to be read again, so one drop frees half of the context.
pub fn make_room_to_answer(encoder: &Encoder, messages: &mut Vec<Value>, options: &Options, context: usize) -> usize {
    let Some(first) = messages.first() else { return 0 };
    let system = usize::from(first["role"] == "system" || first["role"] == "developer");
    let fits = |start: usize, tokens: usize| {
        let kept = [&messages[..system], &messages[start..]].concat().into();
        !encoder.encode(&kept, options, tokens + 1).is_err_and(|error| error.kind() == ContextFull)
    };
    let starts: Vec<_> = (0..messages.len()).filter(|&index| messages[index]["role"] == "user").collect();
    if starts.is_empty() || fits(system, context - options.max_new_tokens.min(context / 4)) {
        return 0;
    }
    let start = starts[starts[..starts.len() - 1].partition_point(|&start| !fits(start, context / 2))];
    messages.drain(system..start).count()
}
