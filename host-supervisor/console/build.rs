//! Lists the page's files for `assets.rs`. They are served as they are, so a build needs no Node.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=page");
    let page = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("page");
    let mut folders = vec![page.clone()];
    let mut rows = Vec::new();
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.is_dir() {
                folders.push(path);
            } else if path
                .extension()
                .is_some_and(|kind| ["css", "html", "js", "svg"].iter().any(|ours| kind == *ours))
            {
                let name = Path::new("/").join(path.strip_prefix(&page)?);
                rows.push(format!("({name:?}, include_str!({path:?})),"));
            }
        }
    }
    rows.sort();
    Ok(fs::write(PathBuf::from(env::var("OUT_DIR")?).join("page.rs"), format!("&[{}]", rows.concat()))?)
}
