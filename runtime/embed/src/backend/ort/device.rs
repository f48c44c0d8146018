//! A GPU, through a provider that ONNX Runtime loads, and tensors in its memory.

use std::ffi::{CStr, c_char};
use std::ptr::{null, null_mut};

use ort_sys as sys;
use parking_lot::Mutex;

use super::{Element, Owned, Runtime, Session, Settings, View, c_string, checked, machine, os_string};
use crate::Result;

pub struct Buffer(Owned<sys::OrtValue>);

pub struct Device {
    runtime: &'static Runtime,
    provider: &'static CStr,
    device: *const sys::OrtEpDevice,
    allocator: *mut sys::OrtAllocator,
}

// SAFETY: both pointers are the environment's, which is never freed.
unsafe impl Send for Device {}
unsafe impl Sync for Device {}

impl Device {
    /// The provider's library lies beside ONNX Runtime, or beside ours.
    pub fn find(runtime: &'static Runtime, name: &str, provider: &'static CStr) -> Result<Self> {
        static REGISTERED: Mutex<Vec<&CStr>> = Mutex::new(Vec::new());
        let (api, env, mut registered) = (runtime.api, runtime.env, REGISTERED.lock());
        if !registered.contains(&provider) {
            let file = libloading::library_filename(format!("onnxruntime_providers_{name}"));
            let places = [runtime.path.with_file_name(&file), machine::own_folder().join(&file)];
            let Some(path) = places.iter().find(|path| path.is_file()) else {
                bail!(Failed: "device {name} needs its provider, {}", places[0].display())
            };
            call!(api, RegisterExecutionProviderLibrary(env, provider.as_ptr(), os_string(path).as_ptr()))?;
            registered.push(provider);
        }
        let all = listed(|start, count| call!(api, GetEpDevices(env, start, count)))?;
        let is_discrete = |&device: &_| unsafe {
            let about = (api.HardwareDevice_Metadata)((api.EpDevice_Device)(device));
            text((api.GetKeyValue)(about, c"Discrete".as_ptr())) == c"1"
        };
        let own = all.into_iter().rev().filter(|&device| text(unsafe { (api.EpDevice_EpName)(device) }) == provider);
        let device = own.max_by_key(is_discrete);
        let device = device.ok_or_else(|| error!(Failed: "{name} found no GPU; check that its driver is installed"))?;
        let memory =
            unsafe { (api.EpDevice_MemoryInfo)(device, sys::OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT) };
        let allocator = make!(api, GetSharedAllocator(env, memory))?;
        ensure!(!allocator.is_null(), Failed: "the provider for {name} lends no memory");
        Ok(Self { runtime, provider, device, allocator })
    }

    /// ONNX Runtime falls back to the CPU in silence, so only the nodes whose names begin with "host." may be there.
    pub fn open(&self, settings: Settings, options: &[[&CStr; 2]], graph: &[u8]) -> Result<Session> {
        let Runtime { api, env, .. } = *self.runtime;
        let [keys, values] = [0, 1].map(|side| Vec::from_iter(options.iter().map(|pair| pair[side].as_ptr())));
        let (own, keys, values) = (settings.options.0, keys.as_ptr(), values.as_ptr());
        call!(api, SessionOptionsAppendExecutionProvider_V2(own, env, &self.device, 1, keys, values, options.len()))?;
        settings.set("session.record_ep_graph_assignment_info", "1")?;
        let session = settings.open(graph)?;
        let loaded = session.session.0;
        for part in listed(|start, count| call!(api, Session_GetEpGraphAssignmentInfo(loaded, start, count)))? {
            let (mut provider, mut name) = (null(), null());
            call!(api, EpAssignedSubgraph_GetEpName(part, &mut provider))?;
            for node in listed(|start, count| call!(api, EpAssignedSubgraph_GetNodes(part, start, count)))? {
                call!(api, EpAssignedNode_GetName(node, &mut name))?;
                let is_in_place = text(provider) == self.provider || text(name).to_bytes().starts_with(b"host.");
                ensure!(is_in_place, Failed: "the GPU has no kernel for {:?} as this model needs it", text(name));
            }
        }
        Ok(session)
    }

    pub fn buffer(&self, element: Element, shape: &[usize]) -> Result<Buffer> {
        let (api, shape) = (self.runtime.api, Vec::from_iter(shape.iter().map(|&size| size as i64)));
        let value = make!(api, CreateTensorAsOrtValue(self.allocator, shape.as_ptr(), shape.len(), element));
        let value = value.map_err(|cause| error!(OutOfMemory: "the GPU has no room; lower cache_bytes: {cause}"))?;
        Ok(Buffer(Owned(value, api.ReleaseValue)))
    }

    pub fn upload(&self, source: &View, target: &Buffer) -> Result<()> {
        self.copy(&self.runtime.value_of(source)?, &target.0)
    }

    pub fn download(&self, source: &Buffer, target: &View) -> Result<()> {
        self.copy(&source.0, &self.runtime.value_of(target)?)
    }

    fn copy(&self, source: &Owned<sys::OrtValue>, target: &Owned<sys::OrtValue>) -> Result<()> {
        let Runtime { api, env, .. } = *self.runtime;
        call!(api, CopyTensors(env, &source.0.cast_const(), &mut target.0.cast_const(), null_mut(), 1))
    }
}

impl Session {
    /// The first run with a number from 1 up is captured, and later ones replay it over the same buffers.
    pub fn run_on_device(&mut self, sides: [Vec<(&CStr, &Buffer)>; 2], capture: Option<usize>) -> Result<()> {
        let api = self.runtime.api;
        let options = Owned(make!(api, CreateRunOptions())?, api.ReleaseRunOptions);
        let number = c_string(&capture.map_or("-1".into(), |number| number.to_string()))?;
        call!(api, AddRunConfigEntry(options.0, c"gpu_graph_id".as_ptr(), number.as_ptr()))?;
        let (names, mut values): (Vec<_>, Vec<_>) =
            sides.iter().flatten().map(|(name, buffer)| (name.as_ptr(), buffer.0.0)).unzip();
        self.invoke(options.0, &names, &mut values, sides[0].len())
    }
}

fn listed<T>(list: impl FnOnce(&mut *const *const T, &mut usize) -> Result<()>) -> Result<Vec<*const T>> {
    let (mut start, mut count) = (null(), 0);
    list(&mut start, &mut count).map(|()| (0..count).map(|index| unsafe { *start.add(index) }).collect())
}

fn text<'a>(pointer: *const c_char) -> &'a CStr {
    if pointer.is_null() { c"" } else { unsafe { CStr::from_ptr(pointer) } }
}
