//! Gives each of an SDK's instructions the meaning that it has in E2B's builder.
//!
//! Line 0 holds the steps that prepare the base. Each instruction has a line, and a last one finishes the template.

use std::collections::HashSet;

use airlock_common::text;
use airlock_core::template::in_login_shell;
use airlock_image::Config;
use airlock_image::recipe::{Action, Command, Copy, Step, Word};
use serde::Deserialize;

use crate::failure::{Failure, Outcome};

const ROOT: &str = "root";
const DEFAULT_USER: &str = "user";
/// These are the functions that the builder's own steps call.
const SETUP: &str = concat!(include_str!("setup.sh"), include_str!("tools.sh"));
/// A login shell reads these, in the order of their names.
const PROFILES: [(&str, &str); 2] = [
    ("00-airlock-path.sh", include_str!("profile_path.sh")),
    ("zz-airlock-bashrc.sh", include_str!("profile_bashrc.sh")),
];
/// This starts its arguments in the user's home, which `$HOME` may not name.
const FROM_HOME: &str = include_str!("from_home.sh");

/// Its other fields tell the SDK how to upload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    pub files_hash: Option<String>,
    pub force: bool,
}

pub struct Steps {
    steps: Vec<Step>,
    line: usize,
    /// The instructions so far leave this user, and the builder's steps leave `acting_user`.
    user: String,
    acting_user: Option<String>,
    /// These users have been made, if they were missing.
    accounts: HashSet<String>,
    /// If not, the builder's folder is `/`, and each command starts in its user's home.
    has_workdir: bool,
}

impl Steps {
    fn new(has_workdir: bool) -> Self {
        let accounts = [ROOT, DEFAULT_USER].map(String::from).into();
        Self {
            steps: Vec::new(),
            line: 0,
            user: DEFAULT_USER.into(),
            acting_user: None,
            accounts,
            has_workdir,
        }
    }

    /// The image's own USER and WORKDIR don't apply. Installing the tools may fail.
    pub fn on_image(installs_tools: bool) -> Self {
        let mut steps = Self::new(false);
        steps.push("WORKDIR /", Action::Workdir(Word::literal("/")));
        if installs_tools {
            steps.set_up("installs missing tools, and adds \"user\"", "install_tools && add_default_user");
        } else {
            steps.set_up("adds \"user\", and goes on without the tools", "add_default_user");
        }
        steps.add_profiles();
        steps
    }

    /// The built-in `base` stands in for E2B's default image, and has the tools and the account.
    pub fn on_base_image() -> Self {
        let mut steps = Self::new(false);
        steps.add_profiles();
        steps
    }

    /// The parent's folder is kept, but not its user.
    pub fn on_sdk_template(parent: &Config) -> Self {
        Self::new(!parent.workdir.is_empty())
    }

    /// The parent lacks what [`Self::finish`] adds. `parent` is empty unless an earlier release built it for an SDK,
    /// whose children count on having its user.
    pub fn on_other_template(parent: &Config) -> Self {
        let mut steps = Self::on_sdk_template(parent);
        if !steps.has_workdir {
            steps.push("WORKDIR /", Action::Workdir(Word::literal("/")));
        }
        steps.set_up("opens /usr/local to \"user\"", "add_default_user && open_usr_local");
        steps.add_profiles();
        if !parent.user.is_empty() {
            steps.user.clone_from(&parent.user);
        }
        steps
    }

    pub fn has_workdir(&self) -> bool {
        self.has_workdir
    }

    pub fn add(&mut self, instruction: &Instruction) -> Outcome<()> {
        self.line += 1;
        let args: Vec<&str> = instruction.args.iter().map(String::as_str).collect();
        let shown = format!("{} {}", instruction.kind, args.join(" "));
        match (&*instruction.kind.to_uppercase(), &args[..], &instruction.files_hash) {
            ("RUN", [script] | [script, ""], _) => self.run(&self.user.clone(), script),
            ("RUN", [script, user], _) => self.run(user, script),
            ("WORKDIR", [folder], _) => self.set_workdir(folder),
            ("USER", [user], _) => {
                let is_number = user.split(':').all(|id| id.parse::<u32>().is_ok());
                if !is_number && (user.contains('$') || self.accounts.insert((*user).into())) {
                    self.set_up(
                        &format!("adds \"{user}\" if it is missing"),
                        &format!("add_user {}", quoted(user)),
                    );
                }
                self.user = (*user).into();
                self.act_as(user);
            }
            ("ENV" | "ARG", pairs, _) if pairs.len() % 2 == 0 => {
                let pairs = pairs.chunks(2).map(|pair| (Word::literal(pair[0]), with_variables(pair[1])));
                self.push(&shown, Action::Env(pairs.collect()));
            }
            ("COPY" | "ADD", [source, destination, more @ ..], Some(hash)) => {
                if !self.has_workdir && !destination.starts_with(['/', '$']) {
                    self.set_workdir(&usual_home(&self.user));
                }
                let given = |at: usize| more.get(at).copied().filter(|text| !text.is_empty());
                let copy = Copy {
                    sources: vec![Word::literal(format!("{hash}/{}", before_wildcards(source)))],
                    destination: with_variables(destination),
                    owner: Some(with_variables(given(0).unwrap_or(&self.user))),
                    mode: given(1).map(Word::literal),
                    ..Copy::default()
                };
                self.push(&shown, Action::Copy(copy));
            }
            (kind, ..) => {
                return Err(Failure::unsupported(&format!(
                    "the step {kind:?} with {} arguments",
                    args.len()
                )));
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<Step> {
        self.line += 1;
        self.set_up("opens /code, /usr/local and /home/user to \"user\"", "finish");
        self.act_as(&self.user.clone());
        self.steps
    }

    fn push(&mut self, shown: &str, action: Action) {
        self.steps.push(Step { line: self.line, text: text::line(shown.as_bytes()), action });
    }

    fn act_as(&mut self, user: &str) {
        if self.acting_user.replace(user.into()).as_deref() != Some(user) {
            self.push(&format!("USER {user}"), Action::User(with_variables(user)));
        }
    }

    fn run(&mut self, user: &str, script: &str) {
        if !self.has_workdir && user == DEFAULT_USER {
            // Released builds count on finding this step's files later, as root or by a relative WORKDIR.
            self.set_workdir(&usual_home(user));
        }
        self.act_as(user);
        let mut argv = in_login_shell(script);
        if !self.has_workdir {
            argv.splice(..0, ["/bin/sh", "-c", FROM_HOME, "sh"].map(String::from));
        }
        self.push(&format!("RUN {script}"), Action::Run(Command::Exec(argv)));
    }

    /// The folders that it makes are the user's.
    fn set_workdir(&mut self, folder: &str) {
        self.act_as(&self.user.clone());
        self.push(&format!("WORKDIR {folder}"), Action::Workdir(with_variables(folder)));
        self.has_workdir = true;
    }

    /// Calls functions of [`SETUP`], as root.
    fn set_up(&mut self, purpose: &str, calls: &str) {
        self.act_as(ROOT);
        if self.has_workdir {
            // No command could start in a folder that an earlier one has removed.
            self.push("WORKDIR .", Action::Workdir(Word::literal(".")));
        }
        let argv = vec!["/bin/sh".into(), "-c".into(), format!("{SETUP}{calls}")];
        self.push(&format!("RUN ({purpose})"), Action::Run(Command::Exec(argv)));
    }

    fn add_profiles(&mut self) {
        let copy = Copy {
            inline: PROFILES.map(|(name, script)| (name.to_string(), Word::literal(script))).into(),
            destination: Word::literal("/etc/profile.d/"),
            ..Copy::default()
        };
        self.push("COPY (settings for login shells)", Action::Copy(copy));
    }
}

/// The image's accounts can't be read before its build.
fn usual_home(user: &str) -> String {
    match user.split(':').next().unwrap_or_default() {
        ROOT | "0" => "/root".into(),
        name if name.starts_with(char::is_alphabetic) && !name.contains('$') => format!("/home/{name}"),
        _ => format!("/home/{DEFAULT_USER}"),
    }
}

/// Variables are expanded, with root's `$HOME` unless the build sets one. A backslash escapes only a `$`.
fn with_variables(text: &str) -> Word {
    let mut escaped = String::new();
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let is_name = |after: &&str| after.starts_with(|next: char| next.is_alphanumeric() || next == '_');
        let home =
            rest.strip_prefix("${HOME}").or(rest.strip_prefix("$HOME").filter(|after| !is_name(after)));
        let (piece, after) = match (home, rest.strip_prefix("\\$")) {
            (Some(after), _) => ("${HOME:-/root}", after),
            (_, Some(after)) => ("\\$", after),
            _ if next == '\\' => ("\\\\", &rest[1..]),
            _ => rest.split_at(next.len_utf8()),
        };
        escaped += piece;
        rest = after;
    }
    Word::parse_text(&escaped).unwrap_or_else(|_| Word::literal(text))
}

/// Returns a shell word in which only variables are expanded.
fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace('`', r"\`").replace("$(", r"\$(");
    format!("\"{escaped}\"")
}

/// An upload holds only what the pattern matched, so the folder above its first wildcard is copied whole.
fn before_wildcards(pattern: &str) -> &str {
    let is_wildcard = |&(at, _): &(usize, &str)| !pattern[..at].ends_with('\\');
    match pattern.match_indices(['*', '?', '[', '{']).find(is_wildcard) {
        Some((at, _)) => pattern[..at].rsplit_once('/').map_or("", |(folder, _)| folder),
        None => pattern,
    }
}
