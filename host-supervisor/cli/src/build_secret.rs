//! `--build-secret`, which has the syntax of Docker's `--secret`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStringExt;

use airlock_common::error::{Context, Result, error};
use airlock_protocol::MAX_BUILD_SECRET;

/// All of them travel in one request, which the supervisor bounds.
const MAX_TOTAL_BYTES: usize = 3 << 20;
const USAGE: &str = "give id=NAME,src=FILE or id=NAME,env=VARIABLE";

#[derive(Clone)]
pub struct BuildSecret {
    id: String,
    source: Source,
}

#[derive(Clone)]
enum Source {
    File(String),
    Variable(String),
}

impl BuildSecret {
    pub fn parse(text: &str) -> Result<Self, String> {
        let [mut id, mut kind, mut file, mut variable] = [None; 4];
        for field in text.split(',') {
            let (key, value) = field.split_once('=').ok_or(USAGE)?;
            let option = match &*key.to_lowercase() {
                "id" => &mut id,
                "type" => &mut kind,
                "src" | "source" => &mut file,
                "env" => &mut variable,
                _ => return Err(USAGE.into()),
            };
            *option = Some(value).filter(|value| !value.is_empty());
        }
        let id = id.ok_or(USAGE)?;
        let source = match (kind, file, variable) {
            (None | Some("env"), None, Some(name)) | (Some("env"), Some(name), None) => {
                Source::Variable(name.into())
            }
            (None | Some("file"), Some(path), None) => Source::File(path.into()),
            (Some("env"), None, None) => Source::Variable(id.into()),
            // An id alone names a variable if there is one, and otherwise a file.
            (None, None, None) if std::env::var_os(id).is_some() => Source::Variable(id.into()),
            (None | Some("file"), None, None) => Source::File(id.into()),
            _ => return Err(USAGE.into()),
        };
        Ok(Self { id: id.into(), source })
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut value = Vec::new();
        match &self.source {
            Source::Variable(name) => {
                value = std::env::var_os(name)
                    .ok_or_else(|| error!(Invalid, "{name} is not set here"))?
                    .into_vec();
            }
            Source::File(path) => {
                let read = File::open(path)
                    .and_then(|file| file.take(MAX_BUILD_SECRET as u64 + 1).read_to_end(&mut value));
                read.context(format_args!("reading {path}"))?;
            }
        }
        if value.len() > MAX_BUILD_SECRET {
            return Err(error!(Invalid, "it is over the limit of {} KiB", MAX_BUILD_SECRET >> 10));
        }
        Ok(value)
    }
}

/// Returns the values by id.
pub fn read_all(secrets: &[BuildSecret]) -> Result<BTreeMap<String, Vec<u8>>> {
    let read = |secret: &BuildSecret| {
        Ok((secret.id.clone(), secret.read().context(format_args!("--build-secret id={}", secret.id))?))
    };
    let values: BTreeMap<_, _> = secrets.iter().map(read).collect::<Result<_>>()?;
    if values.values().map(Vec::len).sum::<usize>() > MAX_TOTAL_BYTES {
        return Err(error!(
            Invalid,
            "the build secrets are over the limit of {} MiB in all",
            MAX_TOTAL_BYTES >> 20
        ));
    }
    Ok(values)
}
