//! The trait through which a build reaches its caller.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::{Config, Error, RunOptions};

/// What a build needs of its caller. Texts that it is given are safe to print.
pub trait Host {
    fn progress(&self, line: &str);

    /// The build polls this often, and ends soon after it is true.
    fn stopped(&self) -> bool;

    /// Returns the template of this name, if there is one.
    fn template(&self, name: &str) -> Result<Option<Template>, Error>;

    /// Runs a command in a sandbox of the image `root`, and writes what it changed as an OCI layer.
    /// The image changes once this returns, so the sandbox must have no more use for it.
    fn run(&self, command: &Run, root: &Path, layer: &mut dyn Write) -> Result<(), Error>;

    /// Does what [`Host::run`] does, with the flags of a `RUN`. No mount is in the layer.
    #[doc(hidden)]
    fn run_with(
        &self,
        command: &Run,
        options: &RunOptions,
        root: &Path,
        layer: &mut dyn Write,
    ) -> Result<(), Error> {
        if !options.is_empty() {
            return Err(Error::Host("this host can't run a step with --mount or --network=none".into()));
        }
        self.run(command, root, layer)
    }

    /// Writes the file at `url` for an `ADD`, and returns when it was last modified.
    #[doc(hidden)]
    fn download(&self, _url: &str, _file: &mut dyn Write) -> Result<Option<SystemTime>, Error> {
        Err(Error::Host("ADD of a URL needs the gateway; use `airlock template build`".into()))
    }

    /// Returns the `ONBUILD` instructions of a template that [`Host::template`] found.
    #[doc(hidden)]
    fn triggers(&self, _template: &str) -> Result<Vec<String>, Error> {
        Ok(Vec::new())
    }
}

/// A root image that an earlier build wrote.
pub struct Template {
    /// The id changes whenever the image does.
    pub id: String,
    pub root: PathBuf,
    pub config: Config,
}

/// All that a `RUN` depends on, besides its root and its flags.
#[derive(serde::Serialize)]
pub struct Run {
    pub argv: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub user: String,
    pub workdir: String,
}
