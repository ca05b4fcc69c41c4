//! The recipe of the `docker` template: `base`, and Debian's Docker.

use std::fs;
use std::path::Path;

use crate::base::{BASE, work_folder};
use crate::debian::Customization;
use crate::digest::Digest;
use crate::error::At;
use crate::{BASE_RECIPE, DebianBuild, Error};

const DOCKER: Customization = Customization {
    packages: &["docker-buildx", "docker-cli", "docker-compose", "docker.io"],
    copy: None,
    script: "docker.sh",
};
const SCRIPT: &str = "usermod --append --groups docker user\n";

/// Names what [`DebianBuild::docker`] makes.
pub fn docker_recipe() -> String {
    format!("docker-{}", Digest::of_json(&(BASE_RECIPE, DOCKER.packages, SCRIPT)).short())
}

impl DebianBuild<'_> {
    pub fn docker(&self, out: &Path, scratch: &Path) -> Result<(), Error> {
        let work = work_folder(scratch)?;
        let work = work.path();
        fs::write(work.join(DOCKER.script), SCRIPT).at(work)?;
        self.write_all(&[BASE, DOCKER], out, work)
    }
}
