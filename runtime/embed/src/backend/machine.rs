//! What each system says about its cores, its memory, and where this library lies.

use std::path::{Path, PathBuf};

const FEWEST_FAST_CORES: usize = 4; // with fewer, the slow ones are most of the processor

/// Every part of a step waits for its slowest thread, and a small model has little to hand out.
pub fn default_threads(hidden_size: usize) -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from); // which heeds a container's quota
    let fast = system::performance_cores().filter(|&count| count >= FEWEST_FAST_CORES);
    fast.unwrap_or_else(num_cpus::get_physical).min(allowed).min((hidden_size / 32).max(16))
}

pub fn usable_memory() -> usize {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    cgroup_limits(Path::new("/sys/fs/cgroup"), &groups).fold(system::memory(), usize::min)
}

/// Those on memory of the process's groups and of all above them, in cgroup v2 and v1.
pub fn cgroup_limits(root: &Path, groups: &str) -> impl Iterator<Item = usize> {
    let own = groups.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    own.flat_map(move |(controllers, group)| {
        let file = if controllers.is_empty() { "memory.max" } else { "memory.limit_in_bytes" };
        let read = move |level| std::fs::read_to_string(root.join(controllers).join(level).join(file)).ok();
        Path::new(group).ancestors().filter_map(move |level| read(level)?.trim().parse().ok())
    })
}

/// The program's, if the crate is linked into it.
pub fn own_folder() -> PathBuf {
    let file = system::own_file().and_then(|file| file.canonicalize().ok()).or_else(|| std::env::current_exe().ok());
    file.and_then(|file| Some(file.parent()?.into())).unwrap_or_default()
}

#[cfg(unix)]
mod system {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;
    use std::path::PathBuf;

    pub fn memory() -> usize {
        unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) as usize * libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    pub fn own_file() -> Option<PathBuf> {
        let mut info: libc::Dl_info = unsafe { std::mem::zeroed() };
        let found = unsafe { libc::dladdr(own_file as *const _, &mut info) } != 0 && !info.dli_fname.is_null();
        let name = found.then(|| unsafe { CStr::from_ptr(info.dli_fname) }.to_bytes())?;
        name.contains(&b'/').then(|| OsStr::from_bytes(name).into()) // a program found on PATH has a bare name
    }

    /// The M5 has two kinds of fast core.
    #[cfg(target_os = "macos")]
    pub fn performance_cores() -> Option<usize> {
        let read = |level: usize, what: &str| {
            let (name, mut value, mut size) = (format!("hw.perflevel{level}.{what}\0"), [0_u8; 64], 64);
            let (name, into) = (name.as_ptr().cast(), value.as_mut_ptr().cast());
            (unsafe { libc::sysctlbyname(name, into, &mut size, std::ptr::null_mut(), 0) } == 0).then_some(value)
        };
        let levels = (0..).map_while(|level| read(level, "name").zip(read(level, "physicalcpu")));
        let fast = levels.filter(|(name, _)| !name.starts_with(b"Efficiency"));
        Some(fast.map(|(_, count)| usize::from(u16::from_le_bytes([count[0], count[1]]))).sum())
    }

    /// Intel lists them apart. Arm gives each core a capacity, and its little ones have under 60% of the most.
    #[cfg(not(target_os = "macos"))]
    pub fn performance_cores() -> Option<usize> {
        let about = |cpu: usize, name| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/{name}")).ok();
        if let Ok(list) = std::fs::read_to_string("/sys/devices/cpu_core/cpus") {
            let range =
                |part: &str| Some(part.split('-').next()?.parse().ok()?..=part.rsplit('-').next()?.parse().ok()?);
            let cpus = list.trim().split(',').filter_map(range).flatten();
            let cores: std::collections::HashSet<_> =
                cpus.map(|cpu| about(cpu, "topology/thread_siblings_list")).collect();
            return Some(cores.len());
        }
        let capacities: Vec<usize> = (0..).map_while(|cpu| about(cpu, "cpu_capacity")?.trim().parse().ok()).collect();
        let most = capacities.iter().max()?;
        Some(capacities.iter().filter(|&own| own * 10 >= most * 6).count()).filter(|&fast| fast < capacities.len())
    }
}

#[cfg(windows)]
mod system {
    use std::os::windows::ffi::OsStringExt;
    use std::path::PathBuf;

    use windows_sys::Win32::System::{LibraryLoader as loader, SystemInformation as information};

    pub fn memory() -> usize {
        let mut status: information::MEMORYSTATUSEX = unsafe { std::mem::zeroed() };
        status.dwLength = size_of_val(&status) as u32;
        unsafe { information::GlobalMemoryStatusEx(&mut status) };
        status.ullTotalPhys as usize
    }

    pub fn own_file() -> Option<PathBuf> {
        let flags =
            loader::GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | loader::GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT;
        let (mut module, mut name) = (std::ptr::null_mut(), vec![0; 1 << 15]);
        unsafe { loader::GetModuleHandleExW(flags, own_file as *const _, &mut module) };
        let length = unsafe { loader::GetModuleFileNameW(module, name.as_mut_ptr(), name.len() as u32) };
        (length > 0).then(|| std::ffi::OsString::from_wide(&name[..length as usize]).into())
    }

    pub fn performance_cores() -> Option<usize> {
        None
    }
}
