//! Turns the steps that an SDK sends into the builder's recipe and context.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use airlock_common::error::{Context, Result, error, from_failure};
use airlock_common::units::GIB;
use airlock_common::{space, text};
use airlock_core::template;
use airlock_core::tenant::Tenant;
use airlock_image::recipe::{Action, Command, Copy, Recipe, Stage, Step, Word};
use airlock_protocol::archive::{self, Origin};
use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{names, uploads};
use crate::failure::{Failure, Outcome, UnknownFields};

/// The image that SDKs start from when they are given none.
const E2B_BASE_IMAGE: &str = "e2bdev/base";
const MAX_CONTEXT: u64 = 32 * GIB;
/// This script gives another image the account that SDKs count on.
const ADD_USER: &str = r#"if ! grep -qs '^user:' /etc/passwd; then
  id=1000; while grep -qs "^[^:]*:[^:]*:$id:" /etc/passwd /etc/group; do id=$((id + 1)); done
  shell=/bin/sh; [ -x /bin/bash ] && shell=/bin/bash
  mkdir -p /etc/sudoers.d /home/user
  echo "user:x:$id:$id::/home/user:$shell" >> /etc/passwd
  echo "user:x:$id:" >> /etc/group
  [ -f /etc/shadow ] && echo 'user:*:1::::::' >> /etc/shadow
  echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
  chmod 440 /etc/sudoers.d/user
  chown "$id:$id" /home/user
fi"#;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Plan {
    from_image: Option<String>,
    from_template: Option<String>,
    from_image_registry: Option<Value>,
    force: bool,
    steps: Vec<Instruction>,
    pub start_cmd: Option<String>,
    pub ready_cmd: Option<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

/// Its other fields tell the SDK how to upload.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Instruction {
    #[serde(rename = "type")]
    kind: String,
    args: Vec<String>,
    files_hash: Option<String>,
    force: bool,
}

fn word(text: &str) -> Option<Word> {
    (!text.is_empty()).then(|| Word::literal(text))
}

fn base_template(tenant: &Tenant, wanted: &str) -> Outcome<String> {
    let name = names::resolve_template(tenant, wanted)?;
    // The builder would take this name for a registry's image.
    let is_ambiguous = template::is_built_in(&name) && !template::is_reserved(&name);
    if is_ambiguous
        && !tenant.templates()?.iter().any(|own| own.name == name && !template::is_built_in_record(own))
    {
        return Err(Failure::invalid(format_args!(
            "no build can start from the built-in template {name:?}; start from \"base\", and install it there"
        )));
    }
    Ok(name)
}

impl Plan {
    /// The cache is used for all of a build, or for none.
    pub fn skips_cache(&self) -> bool {
        self.force || self.steps.iter().any(|step| step.force)
    }

    pub fn recipe(&self, tenant: &Tenant) -> Outcome<Recipe> {
        let step = |line, text: &str, action| Step { line, text: text::line(text.as_bytes()), action };
        let mut steps = Vec::new();
        let mut user = String::from("user");
        let from = match (self.from_template.as_deref(), self.from_image.as_deref()) {
            (Some(name), _) => base_template(tenant, name)?,
            (None, None) => template::BASE.into(),
            (None, Some(image)) if names::split(image).0 == E2B_BASE_IMAGE => template::BASE.into(),
            (None, Some(image)) => {
                steps.push(step(0, "USER root", Action::User(Word::literal("root"))));
                steps.push(step(
                    0,
                    "RUN (adds the account \"user\")",
                    Action::Run(Command::Shell(ADD_USER.into())),
                ));
                image.into()
            }
        };
        let earlier = tenant.templates()?.into_iter().find(|earlier| earlier.name == from);
        match earlier.filter(|earlier| !earlier.build.is_empty()) {
            Some(earlier) => user = earlier.config.user,
            None => {
                steps.push(step(0, "USER user", Action::User(Word::literal("user"))));
                steps.push(step(0, "WORKDIR /home/user", Action::Workdir(Word::literal("/home/user"))));
            }
        }
        if self.from_image.is_none() || from == template::BASE {
            steps.push(step(0, "SHELL /bin/bash -c", Action::Shell(vec!["/bin/bash".into(), "-c".into()])));
        }
        for (at, instruction) in self.steps.iter().enumerate() {
            let shown = format!("{} {}", instruction.kind, instruction.args.join(" "));
            steps.extend(
                instruction.actions(&mut user)?.into_iter().map(|action| step(at + 1, &shown, action)),
            );
        }
        let stage = Stage { from: Word::literal(from), steps, ..Stage::default() };
        Ok(Recipe {
            name: "the template's steps".into(),
            stages: vec![stage],
            ignore: Some(String::new()),
            args: Vec::new(),
        })
    }

    /// Unpacks each upload into a folder that is named after its hash. No link in one is followed.
    pub fn unpack_context(&self, tenant: &Tenant, context: &Path) -> Result<()> {
        for hash in self.steps.iter().filter_map(|step| step.files_hash.as_deref()) {
            let upload = uploads::path(tenant, hash)?;
            let folder = context.join(hash);
            if folder.exists() {
                continue;
            }
            let file =
                File::open(upload).map_err(|_| error!(Invalid, "the files {hash} were not uploaded"))?;
            fs::create_dir(&folder).context("unpacking an upload")?;
            let disk = File::open(&folder).context("unpacking an upload")?;
            let mut file = BufReader::new(file);
            let is_gzip = file.fill_buf().is_ok_and(|start| start.starts_with(b"\x1f\x8b"));
            let tar: Box<dyn Read> =
                if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
            let tar = StopWhenDiskFull(tar.take(MAX_CONTEXT), disk);
            archive::unpack(tar, &folder, None, Origin::Guest).map_err(|failure| {
                let reason = from_failure(failure).to_string();
                error!(Invalid, "{}", reason.replace(&*folder.to_string_lossy(), "the build's context"))
            })?;
        }
        Ok(())
    }

    /// Returns a Docker config that holds the given login, and can name no credential helper.
    pub fn docker_config(&self) -> Outcome<Option<String>> {
        let Some(login) = self.from_image_registry.as_ref().filter(|login| !login.is_null()) else {
            return Ok(None);
        };
        let ("registry", Some(user), Some(password)) = (
            login["type"].as_str().unwrap_or_default(),
            login["username"].as_str(),
            login["password"].as_str(),
        ) else {
            return Err(Failure::unsupported(
                "fromImageRegistry for AWS or GCP, or without a username and a password",
            ));
        };
        let registry = airlock_image::registry_of(self.from_image.as_deref().unwrap_or_default());
        let registry = registry.ok_or_else(|| Failure::invalid("fromImage is not an image's reference"))?;
        Ok(Some(
            json!({"auths": {registry: {"auth": BASE64_STANDARD.encode(format!("{user}:{password}"))}}})
                .to_string(),
        ))
    }
}

/// Stops an archive short of filling the host's disk.
struct StopWhenDiskFull<R>(R, File);

impl<R: Read> Read for StopWhenDiskFull<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        space::ensure_room(&self.1, buffer.len() as u64).and_then(|()| self.0.read(buffer))
    }
}

impl Instruction {
    /// `user` is who the steps run as so far.
    fn actions(&self, user: &mut String) -> Outcome<Vec<Action>> {
        let as_user = |name: &str| Action::User(Word::literal(name));
        let run = |script: &str| Action::Run(Command::Shell(script.into()));
        let args: Vec<&str> = self.args.iter().map(String::as_str).collect();
        Ok(match (self.kind.as_str(), &args[..], &self.files_hash) {
            ("RUN", [script] | [script, ""], _) => vec![run(script)],
            ("RUN", [script, other], _) => vec![as_user(other), run(script), as_user(user)],
            ("WORKDIR", [folder], _) => vec![Action::Workdir(Word::literal(*folder))],
            ("USER", [name], _) => {
                *user = (*name).into();
                vec![as_user(name)]
            }
            ("ENV" | "ARG", pairs, _) if pairs.len() % 2 == 0 => {
                // Values such as "/opt/bin:$PATH" name other variables.
                let pair = |pair: &[&str]| {
                    (
                        Word::literal(pair[0]),
                        Word::parse_text(pair[1]).unwrap_or_else(|_| Word::literal(pair[1])),
                    )
                };
                vec![Action::Env(pairs.chunks(2).map(pair).collect())]
            }
            ("COPY", [source, destination, more @ ..], Some(hash)) => vec![Action::Copy(Copy {
                sources: vec![Word::literal(format!("{hash}/{source}"))],
                destination: Word::literal(*destination),
                owner: more.first().and_then(|owner| word(owner)).or(word(user)),
                mode: more.get(1).and_then(|mode| word(mode)),
                ..Copy::default()
            })],
            (kind, ..) => {
                return Err(Failure::unsupported(&format!(
                    "the step {kind:?} with {} arguments",
                    args.len()
                )));
            }
        })
    }
}
