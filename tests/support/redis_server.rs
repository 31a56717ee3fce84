//! One Redis server. `STAMPEDE_REDIS_SERVER` chooses the binary.

use std::path::PathBuf;
use std::process::Command;

use redis::{Connection, FromRedisValue, RedisResult};
use tempfile::TempDir;
use tower_stampede::Store;

use super::{PATIENCE, Process, free_port, until};

pub struct Redis {
    pub process: Process,
    pub port: u16,
    command: Command,
    folder: TempDir,
}

impl Redis {
    pub async fn start() -> Self {
        Self::configured("", &[]).await
    }

    /// `{port}` in `lines` is the server's port. The tests' own commands use a Unix socket and the
    /// default user.
    pub async fn configured(lines: &str, flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let common = "bind 127.0.0.1\nunixsocket redis.sock\nsave \"\"\nrepl-diskless-sync-delay 0";
        let file = folder.path().join("redis.conf");
        let lines = lines.replace("{port}", &port.to_string());
        std::fs::write(&file, format!("port {port}\n{common}\n{lines}\n")).unwrap();
        let binary = std::env::var_os("STAMPEDE_REDIS_SERVER").unwrap_or("redis-server".into());
        let mut command = Command::new(binary);
        command.current_dir(folder.path()).arg(file).args(flags);
        let mut redis = Self { process: Process::spawn(&mut command), port, command, folder };
        redis.until_up().await;
        redis
    }

    /// Comes back empty, on the same port.
    pub async fn restart(&mut self) {
        self.process.kill();
        self.process = Process::spawn(&mut self.command);
        self.until_up().await;
    }

    async fn until_up(&mut self) {
        until("redis answers", async || {
            assert!(!self.process.has_ended(), "redis ended:\n{}", self.process.output());
            self.try_run::<()>(&["PING"]).is_ok()
        })
        .await;
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.path().join("redis.sock")
    }

    pub fn store(&self) -> Store {
        Store::open(&self.url()).unwrap()
    }

    /// For tests that hold replies back on purpose.
    pub fn patient_store(url: &str) -> Store {
        Store::builder(url).redis_timeout(PATIENCE).build().unwrap()
    }

    pub fn connection(&self) -> RedisResult<Connection> {
        let client = redis::Client::open(format!("redis+unix://{}", self.socket().display()))?;
        let connection = client.get_connection()?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }

    pub fn try_run<T: FromRedisValue>(&self, words: &[&str]) -> RedisResult<T> {
        redis::cmd(words[0]).arg(&words[1..]).query(&mut self.connection()?)
    }

    /// The command's words are separated by spaces.
    #[track_caller]
    pub fn ask<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_run(&command.split(' ').collect::<Vec<_>>()).expect(command)
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.ask(command)
    }

    /// Makes a snapshot fail. Redis then answers writes and PING with MISCONF, also inside scripts.
    pub async fn fail_a_snapshot(&self) {
        // A primary may have left a snapshot for its replica.
        let snapshot = self.folder.path().join("dump.rdb");
        let _ = std::fs::remove_file(&snapshot);
        std::fs::create_dir(snapshot).unwrap();
        self.try_run::<()>(&["CONFIG", "SET", "save", "3600 1"]).unwrap();
        // Redis turns this down while a snapshot for a replica is under way.
        until("a snapshot starts", async || self.try_run::<()>(&["BGSAVE"]).is_ok()).await;
        until("it refuses", async || self.try_run::<()>(&["PING"]).is_err()).await;
    }

    /// Adds `stampede` with the password `PASSWORD`.
    pub fn add_the_manuals_user(&self, more_rights: &str) {
        let manual = include_str!("../../docs/operations.md");
        let rule = manual.lines().find(|line| line.starts_with("ACL SETUSER ")).unwrap();
        self.run(format!("{rule} {more_rights}").trim_end());
    }

    pub fn keys(&self, pattern: &str) -> Vec<String> {
        self.ask(&format!("KEYS {pattern}"))
    }

    /// The values of all leases.
    pub fn leases(&self) -> Vec<String> {
        let value = |key: String| self.ask::<Option<String>>(&format!("GET {key}"));
        self.keys("*:lease:*").into_iter().filter_map(value).collect()
    }

    pub fn info(&self, field: &str) -> String {
        let info: redis::InfoDict = self.ask("INFO");
        info.get(field).unwrap_or_default()
    }

    pub fn subscribers(&self, channel: &str) -> usize {
        self.ask::<(String, usize)>(&format!("PUBSUB NUMSUB {channel}")).1
    }

    /// Starts to record commands. The closure stops, and gives MONITOR's lines.
    pub fn monitor(&self) -> impl FnOnce() -> Vec<String> + use<> {
        let mut monitor = self.connection().unwrap();
        let mut other = self.connection().unwrap();
        redis::cmd("MONITOR").exec(&mut monitor).unwrap();
        move || {
            redis::cmd("ECHO").arg("end-of-record").exec(&mut other).unwrap();
            let next = || String::from_redis_value(monitor.recv_response().unwrap()).unwrap();
            let lines =
                std::iter::repeat_with(next).take_while(|line| !line.contains("end-of-record"));
            lines.filter(|line| !line.contains(" unix:")).collect()
        }
    }

    /// Like [`Self::monitor`], but counts what clients sent, and not what scripts ran.
    pub fn count_commands(&self) -> impl FnOnce() -> usize + use<> {
        let lines = self.monitor();
        move || lines().iter().filter(|line| !line.contains(" lua]")).count()
    }
}

impl Redis {
    /// The slots that processes have of all limits, by the records of their shares.
    pub fn slots_held(&self) -> usize {
        let records = [self.keys("*}:shares"), self.keys("*}:cap")].concat();
        let records = records.iter().map(|key| self.ask::<Option<Vec<u8>>>(&format!("GET {key}")));
        records.flatten().map(|record| slots_in(&record)).sum()
    }
}

fn slots_in(record: &[u8]) -> usize {
    let mut rest = record.splitn(4, |byte| *byte == b' ').nth(3).unwrap();
    let mut slots = 0;
    while !rest.is_empty() {
        let fields: Vec<_> = rest.splitn(6, |byte| *byte == b' ').collect();
        let number =
            |index: usize| str::from_utf8(fields[index]).unwrap().parse::<usize>().unwrap();
        slots += number(2);
        rest = &fields[5][number(4)..];
    }
    slots
}
