//! Points out changes to files that the user's tools run without being asked.

use std::fs;
use std::path::{Path, PathBuf};

use airlock_common::error::Result;

use crate::Remark;
use crate::git::Repository;
use crate::ignores::Globs;

const HOOKS: &str = "git runs it as a hook";

/// Each reason has its patterns, in `.gitignore`'s syntax.
const KINDS: [(&str, &str); 8] = [
    (
        "a hook manager runs it",
        ".husky/ .githooks/ .pre-commit-config.y*ml prek.toml lefthook*.* .lefthook* .overcommit.yml .lintstagedrc* \
         lint-staged.config.* .simple-git-hooks.* .cargo-husky/",
    ),
    ("git reads it", ".gitattributes .gitmodules .gitconfig .lfsconfig"),
    (
        "a shell's hook loads it",
        ".envrc .envrc.* .env mise*.toml .mise*.toml .mise/ .tool-versions flake.nix shell.nix devenv.* .autoenv* \
         .bashrc .bash_profile .profile .zshrc .zshenv",
    ),
    (
        "an editor can run it",
        ".vscode/ *.code-workspace .idea/ .run/ .zed/ .helix/ .devcontainer/ .devcontainer.json .exrc .vimrc .nvim.lua \
         .nvimrc .lazy.lua .dir-locals.el .gdbinit .lldbinit",
    ),
    ("a coding agent can run it", ".claude/ .codex/ .cursor/ .gemini/ .opencode/ .mcp.json opencode.json*"),
    (
        "CI runs it",
        "**/.github/workflows/ **/.github/actions/ .gitlab-ci.yml .circleci/ .buildkite/ .travis.yml .drone.yml \
         .woodpecker* .forgejo/ .gitea/ .ci/ Jenkinsfile azure-pipelines*.yml bitbucket-pipelines.yml",
    ),
    (
        "a package manager can run it",
        "package.json .npmrc .yarnrc* .pnpmfile.cjs setup.py build.rs **/.cargo/config* rust-toolchain*",
    ),
    ("Python can load it unasked", "conftest.py sitecustomize.py usercustomize.py *.pth"),
];

/// Returns the project's own paths that git runs as hooks: by `core.hooksPath`, or through a link.
pub fn hook_paths(repository: &Repository, dir: &Path) -> Vec<PathBuf> {
    let hooks = fs::read_dir(&repository.hooks).into_iter().flatten().flatten().map(|hook| hook.path());
    let resolved = hooks.chain([repository.hooks.clone()]).map(|path| path.canonicalize().unwrap_or(path));
    let inside = resolved.filter_map(|path| Some(path.strip_prefix(dir).ok()?.to_owned()));
    inside.filter(|path| !path.starts_with(".git")).collect()
}

/// `hooks` are patterns for [`hook_paths`].
pub fn check<'a>(paths: impl Iterator<Item = &'a [u8]>, hooks: &[String]) -> Result<Vec<Remark>> {
    let mut kinds = vec![(HOOKS, Globs::new(hooks)?)];
    for (reason, patterns) in KINDS {
        kinds.push((reason, Globs::new(patterns.split_whitespace())?));
    }
    // A file system that ignores case would take .VSCode for .vscode. A link can stand for a folder.
    let covers = |globs: &Globs, path: &[u8]| {
        globs.covers(path, true) || globs.covers(&path.to_ascii_lowercase(), true)
    };
    let remark = |path| {
        kinds.iter().find(|(_, globs)| covers(globs, path)).map(|(reason, _)| Remark::new(path, *reason))
    };
    Ok(paths.filter_map(remark).collect())
}

#[test]
fn only_what_runs_by_itself_is_pointed_out() {
    let paths = [
        "src/main.rs",
        ".envrc",
        "a/.VSCode/tasks.json",
        ".github/workflows/ci.yml",
        ".github/a.md",
        "tools/lint",
    ];
    let found = check(paths.iter().map(|path| path.as_bytes()), &["/tools/lint".into()]).unwrap();
    let found: Vec<_> = found.iter().map(|remark| &remark.path).collect();
    assert_eq!(found, [paths[1], paths[2], paths[3], paths[5]]);
}
