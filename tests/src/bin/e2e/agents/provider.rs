//! A project, and a home whose models and npm registry are `servers.py`, on an address of its own on loopback.

use std::fs;

use airlock_tests::{Cmd, Finished, Folder, Home, Running, work_folder};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::{Value, json};

pub const LANE: &str = "agents";
/// No escaping changes it, so a search for it misses no JSON or log.
pub const KEY: &str = "sk-made-up-7Qz41LmXw0pRt9VbN3c";
const MODELS: [&str; 2] = ["api.anthropic.com", "api.openai.com"];
const REGISTRY: &str = "npm.test";

/// Makes a repository with one commit: `notes.txt`, of ten lines, and `precious.txt`.
pub fn repository() -> Folder {
    Folder::with(
        "git init -q && git config user.name Tester && git config user.email tester@example.com
        seq 10 >notes.txt && echo gold >precious.txt && git add . && git commit -qm First",
    )
}

/// `airlock agent WORDS` in the project, with none of this host's keys.
pub fn agent(home: &Home, project: &Folder, words: &str) -> Cmd {
    let (name, rest) = words.split_once(' ').unwrap_or((words, ""));
    let cmd = home.airlock("agent").arg(name).arg(project.join("")).words(rest).within_minutes(90);
    let keys = ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN", "OPENAI_API_KEY"];
    keys.into_iter().fold(cmd, |cmd, key| cmd.env(key, ""))
}

/// Returns the rows of the attempts' table, without their times.
pub fn table(ran: &Finished) -> Vec<String> {
    let without_time = |row: &str| {
        let mut cells = Vec::from_iter(row.split_whitespace());
        cells.remove(2);
        cells.join(" ")
    };
    ran.text().lines().skip(1).map(without_time).collect()
}

pub struct Provider {
    pub home: Home,
    folder: Folder,
    _servers: Running,
}

impl Provider {
    /// The agents are the built-in ones, on a Debian that has npm already, since no mirror of Debian's is served.
    /// Each test gives a `number` of its own.
    pub fn start(number: u8) -> Self {
        let inputs = work_folder().join(LANE);
        let [_, _, high, low] = std::process::id().to_be_bytes();
        let address = format!("127.{high}.{low}.{number}");
        let folder = Folder::with(&format!(
            "mkdir image && cp -l {inputs:?}/debian.tar image/
            printf '%s\\n' 'FROM scratch' 'ADD debian.tar /' >image/Dockerfile"
        ));
        write_certificates(&folder);
        let servers = Cmd::new("python3").arg("-c").arg(include_str!("servers.py")).arg(&address);
        let mut servers =
            servers.arg(folder.join("")).arg(inputs.join("packages")).within_minutes(240).start();
        assert_eq!(servers.line(), "ready", "the servers did not start on {address}");

        let home = Home::fresh();
        let pins = MODELS.iter().chain([&REGISTRY]).map(|name| format!("'{name}' = '{address}'\n"));
        let agents = ["claude", "codex", "opencode"].map(|name| format!("{name}.template = 'with-npm'\n"));
        home.configure(&format!(
            "[egress]\nca_files = [{:?}]\ndns = ['{address}:53']\nprofiles.apt = ['apt.test']\n[egress.hosts]\n{}[agents]\n{}",
            folder.join("ca.pem"),
            String::from_iter(pins),
            agents.concat()
        ));
        folder.sh(&format!("mkdir -p {inputs:?}/cache && cp -al {inputs:?}/cache {:?}", home.path()));
        let home = home.with_store();
        // The supervisor resolves `@npm` from the environment that it starts with.
        home.airlock("shutdown").ok();
        home.airlock("ls").env("NPM_CONFIG_REGISTRY", format!("http://{REGISTRY}/")).ok();
        home.airlock("template build with-npm").arg(folder.join("image")).within_minutes(60).ok();
        Self { home, folder, _servers: servers }
    }

    /// Keeps the layers that were built, so that the next run doesn't wait for npm.
    pub fn keep_layers(&self) {
        let kept = work_folder().join(LANE).join("cache");
        Cmd::new("cp").arg("-ru").arg(self.home.path().join("cache/.")).arg(kept).ok();
    }

    /// From now on, the model answers each turn with the next of these commands.
    pub fn script(&self, commands: &[&str]) {
        fs::write(self.folder.join("script.json"), json!(commands).to_string()).unwrap();
        fs::write(self.folder.join("requests.jsonl"), "").unwrap();
    }

    /// Returns the `keys` and the tools' `results` of each request since the last script.
    pub fn requests(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.folder.join("requests.jsonl")).unwrap();
        log.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn write_certificates(folder: &Folder) {
    let mut root = CertificateParams::default();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.distinguished_name.push(DnType::CommonName, "The tests' root");
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let server = CertificateParams::new(MODELS.map(String::from)).unwrap().signed_by(&key, &root).unwrap();
    fs::write(folder.join("ca.pem"), root.pem()).unwrap();
    fs::write(folder.join("server.pem"), server.pem() + &key.serialize_pem()).unwrap();
}
