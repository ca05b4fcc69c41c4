//! Turns the plan that an SDK sends into the builder's recipe and context.

mod context;
mod steps;

use std::path::Path;

use airlock_common::error::Result;
use airlock_core::records::TemplateRecord;
use airlock_core::template::{self, Budget, SdkBuild};
use airlock_core::tenant::Tenant;
use airlock_image::recipe::{Recipe, Stage, Word};
use airlock_image::{Config, Dockerfile};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use self::steps::{Instruction, Steps};
use super::{names, uploads};
use crate::failure::{Failure, Outcome, UnknownFields};

/// The image that SDKs start from when they are given none.
const E2B_BASE_IMAGE: &str = "e2bdev/base";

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

impl Plan {
    /// Even the base is prepared again.
    pub fn skips_cache(&self) -> bool {
        self.force
    }

    /// `name` is the template that is being built.
    pub fn recipe(&self, tenant: &Tenant, name: &str) -> Outcome<(Dockerfile, SdkBuild)> {
        let templates = tenant.templates()?;
        let own =
            |name: &str| templates.iter().find(|own| own.name == name && !template::is_built_in_record(own));
        let image = self.from_image.as_deref().unwrap_or(E2B_BASE_IMAGE);
        let parent = match &self.from_template {
            Some(wanted) => names::resolve_template(tenant, wanted)?,
            None if names::split(image).0 == E2B_BASE_IMAGE => template::BASE.into(),
            // As in a Dockerfile, a plain name means a template before it means an image, except for `docker`.
            None if template::is_built_in(image) && template::is_reserved(image) => image.into(),
            // Building `ubuntu` from `ubuntu` means the image, and not the last build.
            None if own(image).is_some() && !image.contains(':') && image != name => image.into(),
            None => {
                let (recipe, sdk) = self.after(image, Steps::on_image(true))?;
                let fallback = Some(self.after(image, Steps::on_image(false))?.0);
                return Ok((recipe, SdkBuild { fallback, ..sdk }));
            }
        };
        let start = match own(&parent) {
            Some(TemplateRecord { config, build_env: Some(_), .. }) => Steps::on_sdk_template(config),
            Some(earlier) if !earlier.build.is_empty() => Steps::on_other_template(&earlier.config),
            None if self.from_template.is_none() => Steps::on_base_image(),
            _ => Steps::on_other_template(&Config::default()),
        };
        // The builder would take a name with a tag for an image's.
        let (recipe, sdk) = self.after(&parent.replace([':', '/', '@'], " "), start)?;
        Ok((recipe, SdkBuild { parent: Some(parent), ..sdk }))
    }

    fn after(&self, from: &str, mut steps: Steps) -> Outcome<(Dockerfile, SdkBuild)> {
        self.steps.iter().try_for_each(|instruction| steps.add(instruction))?;
        let sdk = SdkBuild { has_workdir: steps.has_workdir(), ..SdkBuild::default() };
        let stage = Stage { from: Word::literal(from), steps: steps.finish(), ..Stage::default() };
        let recipe = Recipe {
            name: "the template's steps".into(),
            stages: vec![stage],
            ignore: Some(String::new()),
            args: Vec::new(),
        };
        let forced = self.steps.iter().position(|step| step.force).map(|at| at + 1);
        Ok((Dockerfile::of_sdk(recipe, forced), sdk))
    }

    /// Returns what unpacks the plan's uploads into a folder. Until that has run, none of them is evicted.
    pub fn context_filler(
        &self,
        tenant: &Tenant,
    ) -> Result<impl FnOnce(&Path) -> Result<Budget> + Send + use<>> {
        let hashes: Vec<_> = self.steps.iter().filter_map(|step| step.files_hash.clone()).collect();
        let budget = tenant.budget()?;
        for name in hashes.iter().flat_map(|hash| uploads::file_name(hash)) {
            budget.pin(&name);
        }
        Ok(move |folder: &Path| {
            hashes.iter().try_for_each(|hash| context::unpack(&budget, hash, folder))?;
            budget.unpin_all();
            Ok(budget)
        })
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
