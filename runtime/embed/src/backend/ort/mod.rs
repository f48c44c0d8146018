//! The little of ONNX Runtime's C API that a forward pass needs. Its library is found when the first model opens.

use std::ffi::{CStr, CString, c_char};
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};

use libloading::Library;
pub use ort_sys::ONNXTensorElementDataType as Element;
use ort_sys::{self as sys, OrtLoggingLevel::ORT_LOGGING_LEVEL_FATAL};
use parking_lot::Mutex;

use super::machine;
use crate::{Error, ErrorKind, Result};

pub const BYTE: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
pub const HALF: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16;
pub const FLOAT: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
pub const INT: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
pub const LONG: Element = Element::ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
const OLDEST: [u32; 3] = [1, 31, 0]; // earlier ones misread experts in silence

macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),*)) => {
        checked($api, unsafe { ($api.$function)($($argument),*) })
    };
}

/// For a function whose last argument receives a new object.
macro_rules! make {
    ($api:expr, $function:ident($($argument:expr),*)) => {{
        let mut made = null_mut();
        call!($api, $function($($argument,)* &mut made)).map(|()| made)
    }};
}

pub mod device;

pub struct Runtime {
    path: PathBuf,
    api: &'static sys::OrtApi,
    env: *mut sys::OrtEnv,
    cpu: *mut sys::OrtMemoryInfo,
}

// SAFETY: ONNX Runtime's objects belong to no thread, and these two are never changed.
unsafe impl Sync for Runtime {}
unsafe impl<T> Send for Owned<T> {}
unsafe impl Send for Tensor {}

impl Runtime {
    /// A process keeps the first that loads, since the kernels hold on to its functions.
    pub fn load(given: Option<&Path>) -> Result<&'static Self> {
        static LOADED: Mutex<Option<&'static Runtime>> = Mutex::new(None);
        let mut loaded = LOADED.lock();
        let given = given.map(|path| std::fs::canonicalize(path).unwrap_or(path.into()));
        if let Some(runtime) = *loaded {
            let (own, asked) = (&runtime.path, given.as_ref().unwrap_or(&runtime.path));
            ensure!(
                own == asked,
                "cannot load ONNX Runtime from {}: this process has {}",
                asked.display(),
                own.display()
            );
            return Ok(runtime);
        }
        // The first name is for a folder that may hold another package's too.
        let [own, usual] = ["qwen_onnxruntime", "onnxruntime"].map(libloading::library_filename);
        let beside = [&own, &usual].into_iter().find_map(|name| machine::own_folder().join(name).canonicalize().ok());
        let path = given.or(beside).unwrap_or(usual.into());
        Ok(*loaded.insert(Box::leak(Box::new(Self::open(path)?))))
    }

    fn open(path: PathBuf) -> Result<Self> {
        if std::env::var_os("ORT_DISABLE_TELEMETRY").is_none() {
            // SAFETY: the manual asks a host whose other threads read the environment to set this itself.
            unsafe { std::env::set_var("ORT_DISABLE_TELEMETRY", "1") };
        }
        let failed = |cause| {
            let remedy = match cfg!(windows) && path.is_file() {
                true => "it needs the Microsoft Visual C++ runtime, so install its latest redistributable",
                false => "put it beside this library, or give its path as onnxruntime",
            };
            error!(Failed: "cannot load ONNX Runtime from {} ({cause}); {remedy}", path.display())
        };
        // SAFETY: the library stays loaded for as long as anything of it is used.
        let library = unsafe { Library::new(&path) }.map_err(failed)?;
        let entry = unsafe { library.get::<extern "system" fn() -> &'static sys::OrtApiBase>(b"OrtGetApiBase") };
        let base = entry.map_err(failed)?();
        let named = unsafe { CStr::from_ptr((base.GetVersionString)()) }.to_string_lossy();
        let version =
            [0, 1, 2].map(|place| named.split('.').nth(place).and_then(|part| part.parse().ok()).unwrap_or(0));
        let too_old = || error!(Failed: "{}: ONNX Runtime {named} is too old; use 1.31 or later", path.display());
        let api = (version >= OLDEST).then(|| unsafe { (base.GetApi)(sys::ORT_API_VERSION).as_ref() });
        let api = api.flatten().ok_or_else(too_old)?;
        std::mem::forget(library);
        let env = make!(api, CreateEnv(ORT_LOGGING_LEVEL_FATAL, c"qwen_onnx".as_ptr()))?;
        call!(api, DisableTelemetryEvents(env))?;
        let (allocator, kind) = (sys::OrtAllocatorType::OrtDeviceAllocator, sys::OrtMemType::OrtMemTypeDefault);
        Ok(Self { path, api, env, cpu: make!(api, CreateCpuMemoryInfo(allocator, kind))? })
    }

    pub fn settings(&'static self, threads: usize) -> Result<Settings> {
        let options = Owned(make!(self.api, CreateSessionOptions())?, self.api.ReleaseSessionOptions);
        call!(self.api, SetIntraOpNumThreads(options.0, threads as i32))?;
        call!(self.api, SetSessionLogSeverityLevel(options.0, ORT_LOGGING_LEVEL_FATAL as i32))?;
        call!(self.api, DisableMemPattern(options.0))?; // it keeps a plan for each shape, and shapes never repeat
        Ok(Settings { runtime: self, options })
    }

    fn value_of(&self, View { element, shape, memory, .. }: &View) -> Result<Owned<sys::OrtValue>> {
        let (start, bytes, rank) = (memory.cast(), memory.len(), shape.len());
        let value =
            make!(self.api, CreateTensorWithDataAsOrtValue(self.cpu, start, bytes, shape.as_ptr(), rank, *element));
        Ok(Owned(value?, self.api.ReleaseValue))
    }
}

struct Owned<T>(*mut T, unsafe extern "system" fn(*mut T));

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        unsafe { self.1(self.0) }
    }
}

pub struct Settings {
    runtime: &'static Runtime,
    options: Owned<sys::OrtSessionOptions>,
}

impl Settings {
    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let (key, value) = (c_string(key)?, c_string(value)?);
        call!(self.runtime.api, AddSessionConfigEntry(self.options.0, key.as_ptr(), value.as_ptr()))
    }

    /// The bytes must outlive the session.
    pub unsafe fn lend_data_file(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let (name, start) = (os_string(name.as_ref()), bytes.as_ptr().cast_mut().cast());
        let (api, options) = (self.runtime.api, self.options.0);
        call!(api, AddExternalInitializersFromMemory(options, &name.as_ptr(), &start, &bytes.len(), 1))
    }

    pub fn open_file(self, path: &Path) -> Result<Session> {
        let Runtime { api, env, .. } = *self.runtime;
        let session = make!(api, CreateSession(env, os_string(path).as_ptr(), self.options.0))?;
        Ok(Session { runtime: self.runtime, session: Owned(session, api.ReleaseSession) })
    }

    pub fn add_operators(&self, library: &Path) -> Result<()> {
        call!(self.runtime.api, RegisterCustomOpsLibrary_V2(self.options.0, os_string(library).as_ptr()))
    }

    pub fn leave_graph_as_it_is(&self) -> Result<()> {
        let level = sys::GraphOptimizationLevel::ORT_DISABLE_ALL;
        call!(self.runtime.api, SetSessionGraphOptimizationLevel(self.options.0, level))
    }

    pub fn keep_no_scratch(&self) -> Result<()> {
        call!(self.runtime.api, DisableCpuMemArena(self.options.0))
    }

    pub fn open(self, graph: &[u8]) -> Result<Session> {
        let Runtime { api, env, .. } = *self.runtime;
        let session = make!(api, CreateSessionFromArray(env, graph.as_ptr().cast(), graph.len(), self.options.0))?;
        Ok(Session { runtime: self.runtime, session: Owned(session, api.ReleaseSession) })
    }
}

/// A named tensor over the caller's memory. The graph may write to it only if it was made from a mutable slice.
pub struct View<'a> {
    name: &'a CStr,
    element: Element,
    shape: Vec<i64>,
    memory: *mut [u8],
}

impl<'a> View<'a> {
    pub fn of<T>(name: &'a CStr, element: Element, shape: &[usize], memory: &'a [T]) -> Self {
        let memory = std::ptr::slice_from_raw_parts_mut(memory.as_ptr().cast_mut().cast(), size_of_val(memory));
        Self { name, element, shape: shape.iter().map(|&size| size as i64).collect(), memory }
    }

    pub fn written(name: &'a CStr, element: Element, shape: &[usize], memory: &'a mut [u8]) -> Self {
        Self { memory, ..Self::of::<u8>(name, element, shape, &[]) }
    }

    pub fn renamed(&self, name: &'a CStr) -> Self {
        Self { name, shape: self.shape.clone(), ..*self }
    }
}

/// One that the graph made, of elements four bytes wide.
pub struct Tensor {
    _value: Owned<sys::OrtValue>,
    memory: *mut [f32],
}

impl Deref for Tensor {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        if self.memory.is_empty() { &[] } else { unsafe { &*self.memory } }
    }
}

impl DerefMut for Tensor {
    fn deref_mut(&mut self) -> &mut [f32] {
        if self.memory.is_empty() { &mut [] } else { unsafe { &mut *self.memory } }
    }
}

pub struct Session {
    runtime: &'static Runtime,
    session: Owned<sys::OrtSession>,
}

impl Session {
    /// Fills `targets`, and returns the `wanted` outputs.
    pub fn run(&mut self, inputs: &[View], targets: &[View], wanted: &[&CStr]) -> Result<Vec<Tensor>> {
        let api = self.runtime.api;
        let values =
            inputs.iter().chain(targets).map(|view| self.runtime.value_of(view)).collect::<Result<Vec<_>>>()?;
        let mut pointers: Vec<_> =
            values.iter().map(|value| value.0).chain(wanted.iter().map(|_| null_mut())).collect();
        let names = inputs.iter().chain(targets).map(|view| view.name).chain(wanted.iter().copied());
        let names: Vec<_> = names.map(CStr::as_ptr).collect();
        self.invoke(null(), &names, &mut pointers, inputs.len())?;
        let made: Vec<_> = pointers[values.len()..].iter().map(|&value| Owned(value, api.ReleaseValue)).collect();
        let tensor = |value: Owned<sys::OrtValue>| {
            let mut bytes = 0;
            call!(api, GetTensorSizeInBytes(value.0, &mut bytes))?;
            let start = make!(api, GetTensorMutableData(value.0))?;
            Ok(Tensor { _value: value, memory: std::ptr::slice_from_raw_parts_mut(start.cast(), bytes / 4) })
        };
        made.into_iter().map(tensor).collect()
    }

    /// The inputs come first, and there are `fed` of them.
    fn invoke(
        &mut self,
        how: *const sys::OrtRunOptions,
        names: &[*const c_char],
        values: &mut [*mut sys::OrtValue],
        fed: usize,
    ) -> Result<()> {
        let (wanted, count, values) = (names[fed..].as_ptr(), names.len() - fed, values.as_mut_ptr());
        call!(
            self.runtime.api,
            Run(self.session.0, how, names.as_ptr(), values.cast(), fed, wanted, count, values.add(fed))
        )
    }
}

fn checked(api: &sys::OrtApi, status: sys::OrtStatusPtr) -> Result<()> {
    if status.0.is_null() {
        return Ok(());
    }
    let status = Owned(status.0, api.ReleaseStatus);
    let words = unsafe { CStr::from_ptr((api.GetErrorMessage)(status.0)) }.to_string_lossy();
    let is_memory = pattern!("(?i)out of memory|bad.alloc|failed to allocate").is_match(&words);
    Err(Error(
        format!("ONNX Runtime failed: {}", words.trim()),
        if is_memory { ErrorKind::OutOfMemory } else { ErrorKind::Failed },
    ))
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| error!("{text:?} has a NUL character"))
}

fn os_string(path: &Path) -> Vec<sys::os_char> {
    #[cfg(windows)]
    let units = std::os::windows::ffi::OsStrExt::encode_wide(path.as_os_str());
    #[cfg(not(windows))]
    let units = path.as_os_str().as_encoded_bytes().iter().map(|&byte| byte as sys::os_char);
    units.chain([0]).collect()
}
