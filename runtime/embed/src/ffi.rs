//! The C interface. `include/qwen_onnx.h` has each function's rules, which are also what makes it safe to call.

use std::ffi::{CStr, CString, c_char, c_void};
use std::iter::Peekable;
use std::ptr::null_mut;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::error::catching;
use crate::{Canceller, Error, Model, Reply, Result};

const MAX_JSON_BYTES: usize = 64 << 20;

pub struct Handle {
    reading: Mutex<(Peekable<Reply>, CString)>, // with the event that the caller is looking at
    canceller: Canceller,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn qwen_open(path: *const c_char, options: *const c_char, error: *mut *mut c_char) -> *mut Model {
    unsafe { reporting(error, || Ok(boxed(Model::open(text(path, "the path")?, parsed(options, "the options")?)?))) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn qwen_start(model: Option<&Model>, request: *const c_char, error: *mut *mut c_char) -> *mut Handle {
    let start = || {
        ensure!(!request.is_null(), "the request is a null pointer");
        let reply = given(model)?.start(unsafe { parsed(request, "the request") }?)?;
        Ok(boxed(Handle { canceller: reply.canceller(), reading: Mutex::new((reply.peekable(), CString::default())) }))
    };
    unsafe { reporting(error, start) }
}

#[unsafe(no_mangle)]
extern "C" fn qwen_next(handle: Option<&Handle>) -> *const c_char {
    let Some(handle) = handle else { return std::ptr::null() };
    let (reply, shown) = &mut *handle.reading.lock();
    let event = match reply.next() {
        None => return std::ptr::null(),
        Some(Ok(event)) => json!(event),
        Some(Err(error)) => json!({"error": error.0, "kind": error.1}),
    };
    *shown = c_string(&event.to_string());
    shown.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn qwen_when_ready(handle: Option<&'static Handle>, ready: extern "C" fn(*mut c_void), with: *mut c_void) {
    let address = with.expose_provenance();
    let wait = move || {
        handle.inspect(|handle| _ = handle.reading.lock().0.peek());
        ready(std::ptr::with_exposed_provenance_mut(address));
    };
    if std::thread::Builder::new().stack_size(8 << 20).spawn(wait).is_err() {
        ready(with); // and qwen_next does the waiting
    }
}

#[unsafe(no_mangle)]
extern "C" fn qwen_cancel(handle: Option<&Handle>) {
    if let Some(handle) = handle {
        handle.canceller.cancel();
    }
}

#[unsafe(no_mangle)]
extern "C" fn qwen_free_reply(_: Option<Box<Handle>>) {}

#[unsafe(no_mangle)]
unsafe extern "C" fn qwen_call(
    model: Option<&Model>,
    name: *const c_char,
    request: *const c_char,
    error: *mut *mut c_char,
) -> *mut c_char {
    unsafe {
        reporting(error, || {
            let answer = given(model)?.call(text(name, "the name")?, parsed(request, "the request")?)?;
            Ok(lent(&answer.to_string(), ""))
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn qwen_error_kind(error: *const c_char) -> *const c_char {
    if error.is_null() { error } else { unsafe { error.add(CStr::from_ptr(error).count_bytes() + 1) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn qwen_free_string(string: *mut c_char) {
    if !string.is_null() {
        let length = unsafe { qwen_error_kind(qwen_error_kind(string)).offset_from_unsigned(string) };
        drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(string, length)) });
    }
}

#[unsafe(no_mangle)]
extern "C" fn qwen_close(_: Option<Box<Model>>) {}

unsafe fn reporting<T>(error: *mut *mut c_char, work: impl FnOnce() -> Result<*mut T>) -> *mut T {
    let outcome = catching(work);
    if !error.is_null() {
        let message = |cause: &Error| lent(&cause.0, json!(cause.1).as_str().unwrap_or_default());
        unsafe { error.write(outcome.as_ref().err().map_or(null_mut(), message)) };
    }
    outcome.unwrap_or(null_mut())
}

fn given(model: Option<&Model>) -> Result<&Model> {
    model.ok_or_else(|| error!("the model is a null pointer"))
}

unsafe fn text<'a>(pointer: *const c_char, label: &str) -> Result<&'a str> {
    ensure!(!pointer.is_null(), "{label} is a null pointer");
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|cause| error!("{label}: not valid UTF-8: {cause}"))
}

unsafe fn parsed(pointer: *const c_char, label: &str) -> Result<Value> {
    if pointer.is_null() {
        return Ok(json!({}));
    }
    let source = unsafe { text(pointer, label) }?.trim_start_matches('\u{feff}');
    ensure!(source.len() <= MAX_JSON_BYTES, "{label}: {} bytes, and the limit is {MAX_JSON_BYTES}", source.len());
    // A host that cuts text by UTF-16 units can leave half of an emoji, which it then sends with every later turn.
    let escapes = pattern!(r"\\(?:\\|u[dD][89abAB]..\\u[dD][c-fC-F]..|(u[dD][89a-fA-F]..))");
    let mended = |found: &regex::Captures| if found.get(1).is_some() { r"\ufffd".into() } else { found[0].to_owned() };
    serde_json::from_str(&escapes.replace_all(source, mended))
        .map_err(|cause| error!("{label}: not valid JSON: {cause}"))
}

fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// A string for the caller to free. Its kind lies after its end, so any thread can ask for that.
fn lent(text: &str, kind: &str) -> *mut c_char {
    let both = [text, kind].map(|each| c_string(each).into_bytes_with_nul()).concat();
    Box::into_raw(both.into_boxed_slice()).cast()
}

fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}
