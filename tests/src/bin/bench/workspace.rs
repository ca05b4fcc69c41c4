//! A workspace of 20,000 files, beside a `cp` of the same files.

use std::fs;

use airlock_tests::{Folder, Home, Sandbox, noise};

use crate::report::{self, timed};

const FILES: usize = 20_000;
const LINES: usize = 80;
const ROUNDS: usize = 3;
const WORDS: [&str; 16] = [
    "let", "value", "=", "self", "return", "index", "if", "{", "}", "result", "for", "item", "in", "(", ")",
    "name",
];

/// Each file is about 2.5 KB of text, which compresses to a quarter, as source code does.
fn repository() -> Folder {
    let host = Folder::with("");
    for file in 0..FILES {
        let folder = host.join(format!("files/{}/{}", file / 1000, file / 20));
        fs::create_dir_all(&folder).unwrap();
        let line = |bytes: &[u8]| {
            bytes.iter().map(|byte| WORDS[usize::from(byte % 16)]).collect::<Vec<_>>().join(" ") + "\n"
        };
        fs::write(
            folder.join(format!("{file}.rs")),
            noise(file as u64, LINES * 8).chunks(8).map(line).collect::<String>(),
        )
        .unwrap();
    }
    host.sh("export GIT_CONFIG_GLOBAL=/dev/null; cp -a files app; cd app; git init -q; git add .
         git -c gc.auto=0 -c user.name=a -c user.email=a@example.com commit -qm first; git gc -q");
    host
}

pub fn bench() {
    let host = repository();
    let home = Home::fresh();
    drop(Sandbox::create_in(&home, ""));
    let [mut copies, mut sends, mut diffs] = [const { Vec::new() }; 3];
    for _ in 0..ROUNDS {
        let (create, sandbox) = timed(|| Sandbox::create_in(&home, ""));
        copies.push(timed(|| host.inside(sandbox.cp("files @/work")).within_minutes(30).ok()).0);
        drop(sandbox);
        let (both, id) =
            timed(|| host.inside(home.airlock("create --workspace app")).within_minutes(30).ok());
        sends.push(both.saturating_sub(create));
        let sandbox = Sandbox { id, home: home.clone() };
        sandbox.sh("echo edited >>0/0/0.rs");
        let (diff, patch) = timed(|| sandbox.airlock("workspace diff").ok());
        assert!(patch.ends_with("\n+edited"));
        diffs.push(diff);
    }
    let copy = report::times("cp of the files, without .git", copies);
    let send = report::times("create --workspace, with the history, less a create", sends);
    let diff = report::times("the first workspace diff, after one edit", diffs);
    report::at_most("sending, over cp", send / copy, 1.25);
    report::at_most("the diff, over sending or cp, whichever is less", diff / send.min(copy), 0.1);
}
