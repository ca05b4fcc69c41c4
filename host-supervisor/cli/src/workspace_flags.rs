//! The flags that give a sandbox a workspace. Their doc comments are the text of `--help`.

use std::path::PathBuf;

use airlock_common::error::{Result, error};
use airlock_workspace::Request;
use clap::Args;

const DEFAULT_GUEST_DIR: &str = "/work";

#[derive(Args)]
pub struct WorkspaceFlags {
    /// Copy this project in, with its history, and start commands there [GUEST_DIR: /work]
    #[arg(long, value_name = "DIR[:GUEST_DIR]", value_parser = parse_mapping)]
    pub workspace: Option<Mapping>,
    /// Keep these files out of the workspace. The pattern is as in .gitignore
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Send these files although they are ignored, or look like credentials
    #[arg(long, value_name = "GLOB")]
    pub include: Vec<String>,
}

#[derive(Clone)]
pub struct Mapping {
    dir: PathBuf,
    guest_dir: PathBuf,
}

impl Mapping {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, guest_dir: DEFAULT_GUEST_DIR.into() }
    }
}

fn parse_mapping(text: &str) -> Result<Mapping, String> {
    match text.rsplit_once(':').filter(|_| !PathBuf::from(text).is_dir()) {
        None => Ok(Mapping::new(text.into())),
        Some((dir, guest)) if guest.starts_with('/') && !guest.trim_matches('/').is_empty() => {
            Ok(Mapping { dir: dir.into(), guest_dir: guest.into() })
        }
        Some(_) => Err("GUEST_DIR must be an absolute path below /, such as /work".into()),
    }
}

impl WorkspaceFlags {
    pub fn into_request(self) -> Result<Option<Request>> {
        let Self { workspace, exclude, include } = self;
        if workspace.is_none() && exclude.len() + include.len() > 0 {
            return Err(error!(Invalid, "--exclude and --include need --workspace DIR"));
        }
        Ok(workspace.map(|Mapping { dir, guest_dir }| Request { dir, guest_dir, exclude, include }))
    }
}
