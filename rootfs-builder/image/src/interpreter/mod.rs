//! The recipe of the `code-interpreter-v1` template: `base`, Python's data libraries, and our server.

use std::fs;
use std::path::Path;

use crate::digest::Digest;
use crate::error::At;
use crate::{BASE_RECIPE, Debian, Error, base};

const OPTIONS: [&str; 3] = [
    "--include=python3-aiohttp,python3-ipython,python3-matplotlib,python3-numpy,python3-pandas",
    r#"--customize-hook=cp -R airlock_interpreter "$1/usr/lib/python3/dist-packages""#,
    r#"--customize-hook=chroot "$1" sh -eu < interpreter.sh"#,
];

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
    format!("interpreter-{}", Digest::of_json(&(BASE_RECIPE, OPTIONS, FILES)).short())
}

/// Does what [`build_base`](crate::build_base) does, and adds the code interpreter.
pub fn build_interpreter(
    debian: &Debian,
    out: &Path,
    scratch: &Path,
    progress: &(dyn Fn(&str) + Sync),
) -> Result<(), Error> {
    let work = base::fetch_kernel(debian, out, scratch, progress)?;
    let work = work.path();
    fs::create_dir(work.join("airlock_interpreter")).at(work)?;
    FILES.iter().try_for_each(|(path, text)| fs::write(work.join(path), text)).at(work)?;
    base::write_root(debian, &OPTIONS, out, work, progress)
}
