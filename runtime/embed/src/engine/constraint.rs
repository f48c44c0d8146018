//! Hold the output to a JSON schema, a regular expression or tool calls, as a mask on the logits.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, mpsc};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::trial::within_limits;
use crate::error::{DEEP_STACK, catching};
use crate::options::{Options, ToolChoice};
use crate::text::grammar::reply_grammar;
use crate::text::json::is_true;
use crate::text::prompts::Encoder;
use crate::text::schema::TOO_COMPLEX;
use crate::text::vocabulary::Vocabulary;
use crate::{Error, Result};

const REMEMBERED_GRAMMARS: usize = 16;

type Task = Box<dyn FnOnce(&mut Matcher) + Send>;

/// A matcher recurses, so it lives on a thread with a deep stack. That ends when this is dropped.
pub struct Constraint(mpsc::Sender<Task>);

impl Constraint {
    fn start(mut matcher: Matcher) -> Result<Self> {
        let (sender, tasks) = mpsc::channel::<Task>();
        let serve = move || tasks.into_iter().for_each(|task| task(&mut matcher));
        let thread = std::thread::Builder::new().stack_size(DEEP_STACK).spawn(serve);
        thread.map(|_| Self(sender)).map_err(|cause| error!(OutOfMemory: "cannot start a thread: {cause}"))
    }

    fn ask<T: Send + 'static>(&self, work: impl FnOnce(&mut Matcher) -> Result<T> + Send + 'static) -> Result<T> {
        let (sender, answer) = mpsc::channel();
        self.0.send(Box::new(move |matcher| drop(sender.send(catching(|| work(matcher)))))).ok();
        answer.recv().expect("panics are caught")
    }

    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let allowed = self.ask(|matcher| matcher.compute_mask().map_err(|cause| refusal(&cause.to_string())))?;
        for (id, logit) in logits.iter_mut().enumerate() {
            if id >= allowed.len() || !allowed.get(id) {
                *logit = f32::NEG_INFINITY;
            }
        }
        if logits.iter().any(|logit| logit.is_finite()) { Ok(()) } else { Err(refusal("unsatisfiable")) }
    }

    /// Whether the output is now complete.
    pub fn accept(&mut self, token: u32) -> Result<bool> {
        self.ask(move |matcher| {
            matcher.consume_token(token).map_err(|cause| refusal(&cause.to_string()))?;
            Ok(matcher.is_stopped())
        })
    }
}

/// Compiles constraints for one model, and remembers the latest, refusals too.
#[derive(Default)]
pub struct Grammars {
    factory: OnceLock<Result<Arc<ParserFactory>>>, // built on first use: it takes about a second
    compiled: Mutex<VecDeque<(Value, Result<Matcher>)>>,
}

impl Grammars {
    /// Only a strict tool is promised its whole schema. Another that cannot be enforced is held to its types.
    pub fn compile(&self, encoder: &Encoder, options: &Options, thinking: bool) -> Result<Constraint> {
        let style = options.offers_tools().then(|| encoder.style().map(|style| style.calls)).transpose()?;
        let attempt = |options: &Options, loose: &[&Value]| {
            self.matcher(encoder, reply_grammar(options, style.unwrap_or_default(), thinking, loose)?)
        };
        let matcher = attempt(options, &[]).or_else(|refusal| {
            let lenient: Vec<&Value> = options.callable_functions().filter(|each| !is_true(&each["strict"])).collect();
            if !options.offers_tools() || lenient.is_empty() {
                return Err(refusal);
            }
            let mut alone = Options { tool_choice: ToolChoice::Required, regex: None, ..options.clone() };
            let mut fails_alone = |function: &&Value| {
                alone.tools = vec![Value::clone(function)];
                attempt(&alone, &[]).is_err()
            };
            let failing: Vec<&Value> = lenient.iter().copied().filter(&mut fails_alone).collect();
            attempt(options, if failing.is_empty() { &lenient } else { &failing })
        });
        Constraint::start(matcher?)
    }

    fn matcher(&self, encoder: &Encoder, grammar: Value) -> Result<Matcher> {
        let copy = |outcome: &Result<Matcher>| outcome.as_ref().map(Matcher::deep_clone).map_err(Error::clone);
        if let Some((_, outcome)) = self.compiled.lock().iter().find(|(known, _)| *known == grammar) {
            return copy(outcome);
        }
        let factory = self.factory.get_or_init(|| factory(encoder)).clone()?;
        let parsed: TopLevelGrammar = serde_json::from_value(grammar.clone()).expect("our own form");
        let compile = move || {
            let mut matcher = Matcher::new(factory.create_parser(parsed.clone()));
            let first_mask = matcher.compute_mask(); // some of the work waits for it
            first_mask.map(|_| matcher).map_err(|cause| refusal(&cause.to_string()))
        };
        // Running out of time or memory may be the machine's fault, so it is not remembered.
        let outcome = within_limits(compile)?.ok_or_else(|| refusal("too complex"))?;
        let mut compiled = self.compiled.lock();
        compiled.truncate(REMEMBERED_GRAMMARS - 1);
        compiled.push_front((grammar, copy(&outcome)));
        outcome
    }
}

struct Tokens {
    trie: TokTrie,
    vocabulary: Arc<Vocabulary>,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The usual spelling of text that the grammar forces.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let usual = self.vocabulary.tokenize(text).unwrap_or_default();
            let is_exact = self.trie.decode_raw(&usual) == text.as_bytes();
            if is_exact { usual } else { self.trie.greedy_tokenize(text.as_bytes()) }
        })
    }
}

fn factory(encoder: &Encoder) -> Result<Arc<ParserFactory>> {
    let vocabulary = encoder.vocabulary()?.clone();
    let saved = serde_json::from_str(&encoder.metadata.tokenizer).unwrap_or(json!({}));
    let mut tokens = llguidance::token_bytes_from_tokenizer_json(&saved)
        .map_err(|_| error!("constraints need a byte-level or SentencePiece tokenizer"))?;
    let ends = encoder.metadata.stop_ids.iter().chain(encoder.turn_end_ids()).copied();
    let mut ends: Vec<u32> = ends.filter(|&id| (id as usize) < tokens.len()).collect();
    for (id, token) in &vocabulary.added {
        let has_no_text = vocabulary.special.contains(id) || ends.contains(id);
        let prefix: &[u8] = if has_no_text { &[TokTrie::SPECIAL_TOKEN_MARKER] } else { &[] };
        tokens[*id as usize] = [prefix, token.content.as_bytes()].concat();
    }
    if ends.is_empty() {
        ends.push(tokens.len() as u32); // it must have one, though none will be sampled
        tokens.push(vec![TokTrie::SPECIAL_TOKEN_MARKER]);
    }
    let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, ends[0]), &tokens).with_eos_tokens(&ends);
    let tokens: TokEnv = Arc::new(Tokens { trie, vocabulary });
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| refusal(&cause.to_string()))?;
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(Arc::new(factory))
}

/// The cause alone: the rest of a complaint is our grammar.
fn refusal(complaint: &str) -> Error {
    let first_line = complaint.lines().next().unwrap_or_default();
    let reason = if let Some(found) = pattern!(r"(?m)^error: (.*)").captures(complaint) {
        format!("a pattern is not valid: {}", &found[1])
    } else if pattern!("[Uu]nsatisfiable|NoExtension").is_match(first_line) {
        "no answer can fit it".into()
    } else if pattern!("(?i)too (many|large|big|complex)|fuel|exceed|limit|current row|lexer error")
        .is_match(first_line)
    {
        TOO_COMPLEX.into()
    } else {
        pattern!(r"^.*?at \d+\(\d+\): (failed to compile JSON schema: )?").replace(first_line, "").into()
    };
    error!("the constraint cannot be used: {reason:.300}")
}
