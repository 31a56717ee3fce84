//! Pins threads and servers to cores, and reads the CPU time that they have used.

use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

/// Threads and processes that this thread starts afterwards inherit the cores.
pub fn pin_this_thread(cores: &[usize]) {
    let mut set = CpuSet::new();
    for core in cores {
        set.set(*core);
    }
    sched_setaffinity(None, &set).expect("the benchmarks need cores 0 and 1");
}

pub fn pin(process: u32, core: usize) {
    let mut taskset = std::process::Command::new("taskset");
    taskset.args(["-a", "-p", "-c", &core.to_string(), &process.to_string()]);
    assert!(taskset.output().unwrap().status.success());
}

pub fn time_of_this_thread() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap()
}

/// Leaves out child processes, and threads that have ended.
pub fn time_of(process: u32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).unwrap();
    let nanos = |thread: std::fs::DirEntry| {
        let times = std::fs::read_to_string(thread.path().join("schedstat")).ok()?;
        times.split(' ').next()?.parse::<u64>().ok()
    };
    Duration::from_nanos(threads.flatten().filter_map(nanos).sum())
}
