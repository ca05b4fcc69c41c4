//! The recipe of the `code-interpreter-v1` template: `base`, Python's data libraries, and our server.

use std::fs;
use std::path::Path;

use crate::base::{BASE, work_folder};
use crate::debian::Customization;
use crate::digest::Digest;
use crate::error::At;
use crate::{BASE_RECIPE, Debian, DebianBuild, Error};

const INTERPRETER: Customization = Customization {
    packages: &[
        "python3-aiohttp",
        "python3-ipython",
        "python3-matplotlib",
        "python3-numpy",
        "python3-pandas",
    ],
    copy: Some(("airlock_interpreter", "/usr/lib/python3/dist-packages")),
    script: "interpreter.sh",
};

macro_rules! files {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!($path))),*] };
}

const FILES: &[(&str, &str)] = files![
    "interpreter.sh",
    "airlock_interpreter/__init__.py",
    "airlock_interpreter/__main__.py",
    "airlock_interpreter/backend.py",
    "airlock_interpreter/charts.py",
    "airlock_interpreter/contexts.py",
    "airlock_interpreter/forms.py",
    "airlock_interpreter/kernel.py",
    "airlock_interpreter/server.py",
    "airlock_interpreter/shell.py",
    "airlock_interpreter/wire.py",
    "airlock_interpreter/zygote.py",
];

/// Names what [`build_interpreter`] makes.
pub fn interpreter_recipe() -> String {
    format!("interpreter-{}", Digest::of_json(&(BASE_RECIPE, INTERPRETER.packages, FILES)).short())
}

/// Does what [`build_base`](crate::build_base) does, and adds the code interpreter.
pub fn build_interpreter(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    DebianBuild::without_vm(debian, progress).interpreter(out, scratch)
}

impl DebianBuild<'_> {
    pub fn interpreter(&self, out: &Path, scratch: &Path) -> Result<(), Error> {
        let work = work_folder(scratch)?;
        let work = work.path();
        fs::create_dir(work.join("airlock_interpreter")).at(work)?;
        FILES.iter().try_for_each(|(path, text)| fs::write(work.join(path), text)).at(work)?;
        self.write_all(&[BASE, INTERPRETER], out, work)
    }
}
