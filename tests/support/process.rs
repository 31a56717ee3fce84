//! A child process that ends with its handle.

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use tempfile::NamedTempFile;

use super::until;

pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = NamedTempFile::new().unwrap();
        let file = || output.as_file().try_clone().unwrap();
        let child = command.stdin(Stdio::null()).stdout(file()).stderr(file()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { child, output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// All that it has printed.
    pub fn output(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(self.output.path()).unwrap()).into_owned()
    }

    /// Waits for a line with `text` in it, and gives the rest of that line.
    pub async fn printed(&mut self, text: &str) -> String {
        let mut rest = None;
        until(&format!("a process prints {text:?}"), async || {
            let ended = self.has_ended();
            let output = self.output();
            let after = output.split_once(text).and_then(|(_, after)| after.split_once('\n'));
            rest = after.map(|(rest, _)| rest.to_owned());
            assert!(rest.is_some() || !ended, "it ended without {text:?}:\n{output}");
            rest.is_some()
        })
        .await;
        rest.unwrap()
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    pub fn freeze(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    pub fn resident_bytes(&self) -> usize {
        resident_bytes(self.id())
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub fn resident_bytes(process: u32) -> usize {
    let ps = Command::new("ps").args(["-o", "rss=", "-p", &process.to_string()]).output();
    1024 * str::from_utf8(&ps.unwrap().stdout).unwrap().trim().parse::<usize>().unwrap()
}

/// An example of the running binary's profile. `cargo test` builds them, unless `--test` narrows it.
pub fn example(name: &str) -> Command {
    let this = std::env::current_exe().unwrap();
    Command::new(this.ancestors().nth(2).unwrap().join("examples").join(name))
}

/// Lies below the ephemeral ports, so no connection takes it while its server is down. The port
/// 10,000 above it, which a cluster's bus uses, is free too.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..10_000)));
    let is_free = |port: u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    let mut ports = (0..10_000).map(|_| 10_000 + (NEXT.fetch_add(1, Relaxed) % 10_000) as u16);
    ports.find(|port| is_free(*port) && is_free(port + 10_000)).expect("no free port")
}
