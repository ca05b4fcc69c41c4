//! Installs Debian with nothing of the host's but a VM.
//!
//! The essential packages are unpacked into an image, which is enough for dpkg to run. A VM boots that image,
//! and dpkg installs every package for real.

use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Seek, Write};
use std::path::Path;

use super::archive::Archive;
use super::deb::{data_tar, uncompressed};
use super::setup::{Customization, DPKG_FILTERS, DebianBuild, Installer};
use crate::archive::Form;
use crate::cache::BoundedFile;
use crate::error::At;
use crate::root::Root;
use crate::{Error, ROOT_FILE, Run};

/// The VM finds its packages and scripts in this folder, which `install.sh` removes.
const STAGE: &str = "bootstrap";

/// `out` has the kernel, and gets the root image. `work` has the customizations' files.
pub(crate) fn install(
    build: &DebianBuild,
    installer: &dyn Installer,
    archive: &Archive,
    customizations: &[Customization],
    out: &Path,
    work: &Path,
) -> Result<(), Error> {
    let mut root = Root::create(&work.join(ROOT_FILE))?;
    let sources = add_packages(build, archive, customizations, &mut root)?;
    let mut script = String::from(include_str!("install.sh"));
    for Customization { copy, script: name, .. } in customizations {
        if let Some((from, into)) = copy {
            let mut tar = tar::Builder::new(Vec::new());
            tar.follow_symlinks(false);
            let tar = tar
                .append_dir_all(format!("{STAGE}/{from}"), work.join(from))
                .and_then(|()| tar.into_inner());
            root.unpack(&tar.at(work)?[..], Form::Plain)?;
            script += &format!("cp -R --preserve=timestamps {from} {into}\n");
        }
        root.add_file(&format!("{STAGE}/{name}"), &fs::read(work.join(name)).at(work)?)?;
        script += &format!("quietly sh -eu <{name}\n");
    }
    script += &format!("cd / && rm -r /{STAGE}\n");
    root.add_file("etc/apt/sources.list", sources.as_bytes())?;
    root.add_file("etc/dpkg/dpkg.cfg.d/99airlock", (DPKG_FILTERS.join("\n") + "\n").as_bytes())?;

    let argv = ["/bin/bash", "-euc", &script].map(String::from).into();
    let command = Run { argv, env: Default::default(), user: String::new(), workdir: format!("/{STAGE}") };
    let mut layer = BoundedFile::new_in(work)?;
    let mut writer = BufWriter::new(&mut layer);
    installer.run(&command, out, root.seal()?, &mut writer)?;
    writer.flush().at(work)?;
    drop(writer);

    (build.progress)("Writing the root image");
    let mut layer: &File = layer.file.as_file();
    layer.rewind().at(work)?;
    root.unpack(BufReader::new(layer), Form::Layer)?;
    root.compact_into(&out.join(ROOT_FILE))
}

/// Returns the lines for apt's `sources.list`.
fn add_packages(
    build: &DebianBuild,
    archive: &Archive,
    customizations: &[Customization],
    root: &mut Root,
) -> Result<String, Error> {
    let minimal = archive.plan(&[])?;
    let wanted: Vec<&str> = customizations.iter().flat_map(|added| added.packages).copied().collect();
    let plan = archive.plan(&wanted)?;
    (build.progress)(&format!("Downloading {} packages", plan.packages.len()));
    let mut packages = Vec::from_iter(&plan.packages);
    // It has the links from /bin and /lib into /usr.
    packages.sort_by_key(|package| package.name != "base-files");
    for (index, package) in packages.into_iter().enumerate() {
        let deb = uncompressed(&archive.download(&plan, package)?)?;
        let is_essential = minimal.packages.iter().any(|essential| essential.name == package.name);
        if is_essential {
            root.unpack(data_tar(&deb)?, Form::Plain)?;
        }
        let folder = if is_essential { "essential" } else { "others" };
        root.add_file(&format!("{STAGE}/{folder}/{index:04}.deb"), &deb)?;
    }
    Ok(plan.archives.iter().map(|source| format!("deb {} {} main\n", source.mirror, source.suite)).collect())
}
