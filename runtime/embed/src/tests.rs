//! The cases that Python's tests read too, and seeded properties of what we parse ourselves.
//!
//! To fuzz for longer, set QWEN_ONNX_ROUNDS to a million or so.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::backend::Shortlist;
use crate::backend::machine::cgroup_limits;
use crate::engine::sampling::{Sampler, likeliest};
use crate::file::metadata::Metadata;
use crate::file::one_node::as_one_node;
use crate::file::protobuf::{Message, bytes_field};
use crate::options::{Fields, Loading, Options};
use crate::text::calls::{CallReader, CallStyle};
use crate::text::grammar::reply_grammar;
use crate::text::json::as_json;
use crate::text::parser::{MARKERS, Parser, Start};
use crate::text::prompts::Encoder;
use crate::text::shortening::make_room_to_answer;
use crate::text::transcript::Transcript;
use crate::{Event, Result, Value, json};

const STYLES: [CallStyle; 3] = [CallStyle::Json, CallStyle::BareJson, CallStyle::Xml];

fn read(name: &str) -> Value {
    let folder =
        std::env::var("QWEN_ONNX_CASES").unwrap_or(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/cases").into());
    serde_json::from_slice(&std::fs::read(format!("{folder}/{name}.json")).unwrap()).unwrap()
}

fn encoder(template: &str) -> Encoder {
    let entries = &read("templates")[template];
    let metadata = Metadata {
        vocab_size: 320,
        tokenizer: read("tokenizer").to_string(),
        chat_template: entries["chat_template"].as_str().unwrap().into(),
        style: serde_json::from_value(entries["style"].clone()).ok(),
        vision: serde_json::from_value(entries["vision"].clone()).ok(),
        ..Metadata::default()
    };
    Encoder::new(Arc::new(metadata), &Loading::read(Fields::of(json!({}), "").unwrap()).unwrap()).unwrap()
}

fn options(given: Value) -> Result<Options> {
    Options::read(Fields::of(given, "the request")?, &Default::default())
}

fn merged(events: impl IntoIterator<Item = Event>) -> Vec<Value> {
    let mut all = Vec::new();
    for event in events {
        match (all.last_mut(), event) {
            (Some(Event::Content(text)), Event::Content(more)) => *text += &more,
            (Some(Event::Reasoning(text)), Event::Reasoning(more)) => *text += &more,
            (_, event) => all.push(event),
        }
    }
    all.iter().map(|event| json!(event)).collect()
}

/// As in tests/shared_cases.py.
fn outcome(encoder: &Encoder, case: &Value) -> Result<Value> {
    let mut fields = Fields::of(case["request"].clone(), "the request")?;
    let (mut prompt, options) = (fields.prompt()?, Options::read(fields, &Default::default())?);
    let context = case["context"].as_u64().unwrap_or(2048) as usize;
    if options.drop_turns {
        make_room_to_answer(encoder, prompt.as_array_mut().unwrap(), &options, context);
    }
    let (encoded, vocabulary) = (encoder.encode(&prompt, &options, context)?, encoder.vocabulary()?);
    let Some(text) = case["writes"].as_str() else {
        let is_added = |id: &u32| vocabulary.added.contains_key(id);
        let runs = encoded.ids.chunk_by(|a, b| !is_added(a) && !is_added(b));
        return Ok(runs
            .map(|run| if is_added(&run[0]) { json!(run[0]) } else { json!(vocabulary.decode(run)) })
            .collect());
    };
    let (mut transcript, mut events) = (Transcript::new(encoder, &encoded, &options)?, Vec::new());
    for (index, token) in vocabulary.tokenize(text)?.into_iter().map(Some).chain([None]).enumerate() {
        events.extend(transcript.push(token, token.is_none(), index >= options.min_tokens));
        if transcript.is_stopped() {
            return Ok([merged(events), vec![json!("stopped")]].concat().into());
        }
    }
    Ok(merged(events).into())
}

#[test]
fn the_shared_cases() {
    let mut failures = Vec::new();
    for case in ["prompts", "images", "replies", "arguments", "refusals"]
        .map(read)
        .iter()
        .flat_map(|file| file.as_array().unwrap())
    {
        let found = outcome(&encoder(case["template"].as_str().unwrap_or("qwen")), case);
        let is_right = match &found {
            Ok(result) => as_json(result) == as_json(&case["gives"]), // a float may be spelt in several ways
            Err(error) => {
                let is_of_kind = json!(error.kind()) == *case.get("kind").unwrap_or(&json!("bad_request"));
                is_of_kind && case["error"].as_str().is_some_and(|words| error.0.contains(words))
            }
        };
        failures.extend((!is_right).then(|| format!("{case}\ngave {}", found.unwrap_or_else(|error| error.0.into()))));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

pub fn rounds(mut check: impl FnMut(&mut ChaCha8Rng)) {
    for seed in 0..std::env::var("QWEN_ONNX_ROUNDS").map_or(3000, |count| count.parse().unwrap()) {
        check(&mut ChaCha8Rng::seed_from_u64(seed));
    }
}

fn any_value(random: &mut ChaCha8Rng, depth: usize) -> Value {
    const WORDS: &str = "$ref $defs # #/$defs/a #/properties/a #/0 a é type properties required items anyOf allOf oneOf \
        enum const string object nullable pattern patternProperties additionalProperties ^ role user assistant tool \
        content text tool_calls tool_call_id function name arguments <|im_end|>";
    let words: Vec<_> = WORDS.split(' ').collect();
    let size = random.random_range(0..4);
    match random.random_range(0..if depth == 0 { 4 } else { 9 }) {
        0 => json!([null, true, false, 0, -1.5])[random.random_range(0..5_usize)].clone(),
        1..4 => json!(words.choose(random)),
        4 | 5 => (0..size).map(|_| any_value(random, depth - 1)).collect(),
        _ => (0..size).map(|_| (*words.choose(random).unwrap(), any_value(random, depth - 1))).collect(),
    }
}

#[test]
fn events_do_not_depend_on_the_cuts() {
    let call = r#"{"name": "f", "arguments": {"a": "é"}}"#;
    let others =
        [call, "<function=f>", "<parameter=a>", "</parameter>", "</function>", "\n", " ", "<", "{", "\"", "'", "北"];
    let words = [&MARKERS[..], &others].concat();
    rounds(|random| {
        let text: String = (0..random.random_range(0..12)).map(|_| *words.choose(random).unwrap()).collect();
        let (style, schema) = (*STYLES.choose(random).unwrap(), any_value(random, 3));
        let start = *[Start::Opening, Start::Thinking, Start::Reasoning, Start::Content].choose(random).unwrap();
        let events = |pieces: Vec<String>| {
            let functions = [("f".into(), schema.clone())].into_iter().collect();
            let mut parser = Parser::new(Some(CallReader { style, functions }), start);
            let parts: Vec<_> = pieces.iter().flat_map(|piece| parser.push(piece, false)).collect();
            merged(parts.into_iter().chain(parser.push("", true)).flatten())
        };
        assert_eq!(events(vec![text.clone()]), events(text.chars().map(String::from).collect()), "{text:?}");
    });
}

#[test]
fn any_schema_or_message_gives_a_result_or_a_refusal() {
    let (encoders, mut results) = (["xml", "deepseek", "no tools"].map(encoder), 0);
    rounds(|random| {
        let parameters = json!({"properties": {"a": any_value(random, 3), "b": true}, "allOf": [any_value(random, 4)]});
        let tool = json!({"name": "f", "strict": random.random::<bool>(), "parameters": parameters});
        let given = options(json!({"tools": [tool], "tool_choice": "required"})).unwrap();
        for loose in [&[][..], &[&tool]] {
            results += usize::from(reply_grammar(&given, *STYLES.choose(random).unwrap(), false, loose).is_ok());
        }
        let reader = CallReader { style: CallStyle::Xml, functions: [("f".into(), parameters)].into_iter().collect() };
        assert_eq!(
            reader.read(&format!("<function=f><parameter=a>{}</parameter></function>", any_value(random, 2))).len(),
            1
        );
        let call = json!({"name": "f", "arguments": any_value(random, 2), "id": any_value(random, 1)});
        let messages = json!([{"role": "assistant", "content": any_value(random, 2), "tool_calls": [call]}]);
        for prompt in [messages, any_value(random, 3)] {
            results += usize::from(encoders.choose(random).unwrap().encode(&prompt, &given, 2048).is_ok());
        }
    });
    assert!(results > 0);
}

#[test]
fn a_damaged_file_is_read_or_refused() {
    let entry = |key, value: &str| {
        bytes_field(
            14,
            &[bytes_field(1, format!("qwen_onnx.{key}").as_bytes()), bytes_field(2, value.as_bytes())].concat(),
        )
    };
    let node =
        [bytes_field(1, b"x"), bytes_field(2, b"y"), bytes_field(4, b"Op"), bytes_field(5, &bytes_field(1, b"n"))];
    let graph = [
        bytes_field(1, &node.concat()),
        bytes_field(11, &bytes_field(1, b"x")),
        bytes_field(12, &bytes_field(1, b"y")),
    ];
    let sizes =
        ["format_version", "layers", "kv_heads", "head_dim", "vocab_size", "max_positions"].map(|key| entry(key, "1"));
    let file = [bytes_field(7, &graph.concat()), sizes.concat()].concat();
    let is_whole = |bytes: &[u8]| {
        as_one_node(bytes, true).is_some() & Message::parse(bytes).is_some_and(|m| Metadata::read(&m).is_ok())
    };
    assert!(is_whole(&file));
    rounds(|random| {
        let mut damaged = file.clone();
        for _ in 0..random.random_range(1..4) {
            damaged[random.random_range(0..file.len())] = random.random();
        }
        is_whole(&damaged);
        assert!(!is_whole(&file[..random.random_range(0..file.len())]));
    });
}

#[test]
fn a_shortlist_gives_the_token_that_the_whole_row_would() {
    let mut settled = 0;
    rounds(|random| {
        let mut logits: Vec<f32> = (0..1500).map(|_| random.random_range(-300..300) as f32 / 50.0).collect();
        let best: Vec<_> = likeliest(&logits, 65).into_iter().take(65).collect();
        let given = json!({"seed": 1, "top_k": random.random_range(0..70), "top_p": 0.9, "repetition_penalty": 1.1});
        let sampler = || Sampler::new(&options(given.clone()).unwrap(), &[best[0].0, best[5].0]);
        if let Some(token) = sampler().sample_shortlist(&Shortlist { best: best[..64].into(), bound: best[64].1 }, 1500)
        {
            assert_eq!(token, sampler().sample(&mut logits));
            settled += 1;
        }
    });
    assert!(settled > 0);
}

#[test]
fn tokens_come_as_often_as_the_filters_say() {
    let mut logits = vec![f32::NEG_INFINITY; 1200];
    for (index, chance) in [0.1_f32, 0.4, 0.2, 0.3].into_iter().enumerate() {
        logits[index * 300] = chance.ln();
    }
    for (mut given, odds) in [
        (json!({"temperature": 1}), [1.0, 4.0, 2.0, 3.0]),
        (json!({"temperature": 0.5}), [1.0, 16.0, 4.0, 9.0]),
        (json!({"top_k": 2}), [0.0, 4.0, 0.0, 3.0]),
        (json!({"top_p": 0.75}), [0.0, 4.0, 2.0, 3.0]),
        (json!({"top_p": 0.75, "top_k": 3}), [0.0, 4.0, 0.0, 3.0]),
        (json!({"min_p": 0.3}), [0.0, 4.0, 2.0, 3.0]),
    ] {
        given["seed"] = 0.into();
        let (mut sampler, mut counts) = (Sampler::new(&options(given).unwrap(), &[]), [0.0_f64; 4]);
        (0..10_000).for_each(|_| counts[sampler.sample(&mut logits.clone()) as usize / 300] += 1e-4);
        for (count, own) in counts.into_iter().zip(odds) {
            assert!(
                (count - own / odds.iter().sum::<f64>()).abs() < 0.015 && (count == 0.0) == (own == 0.0),
                "{counts:?}"
            );
        }
    }
}

#[test]
fn a_negative_penalty_can_lift_a_token_from_outside_the_shortlist() {
    for name in ["presence_penalty", "frequency_penalty"] {
        let mut sampler = Sampler::new(&options(json!({name: -2})).unwrap(), &[]);
        sampler.count(2);
        let shortlist = Shortlist { best: vec![(0, 1.0), (1, 0.5)], bound: 0.0 };
        let token = sampler.sample_shortlist(&shortlist, 3).unwrap_or_else(|| sampler.sample(&mut [1.0, 0.5, 0.0]));
        assert_eq!(token, 2, "{name}");
    }
}

#[test]
fn a_memory_limit_may_be_on_any_group_above() {
    let root = std::env::temp_dir().join(format!("cgroup{}", std::process::id()));
    for (file, text) in
        [("a/memory.max", "900\n"), ("a/b/memory.max", "max\n"), ("memory/c/memory.limit_in_bytes", "7")]
    {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }
    assert_eq!(Vec::from_iter(cgroup_limits(&root, "0::/a/b\n4:memory:/c/d\n3:cpu:/c\n")), [900, 7]);
    std::fs::remove_dir_all(root).unwrap();
}
