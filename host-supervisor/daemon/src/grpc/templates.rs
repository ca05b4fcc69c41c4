//! Converts between the API's template messages and the core's types.

use std::time::Duration;

use airlock_common::OPERATOR;
use airlock_common::error::{Result, error};
use airlock_common::home::{Folder, Home};
use airlock_core::image::from_builder;
use airlock_core::records::TemplateRecord;
use airlock_core::template::{BuildRequest, Source};
use airlock_image::{Dockerfile, Inputs, Tally};
use airlock_protocol::{MAX_BUILD_SECRET, host};
use airlock_vmm::Size;

use super::convert::path;

/// Reads the Dockerfile, so it waits on the disk.
pub fn build(request: host::BuildTemplateRequest) -> Result<BuildRequest> {
    if request.build_secrets.iter().any(|(id, value)| id.is_empty() || value.len() > MAX_BUILD_SECRET) {
        return Err(error!(
            Invalid,
            "a build secret needs an id, and takes up to {} KiB",
            MAX_BUILD_SECRET >> 10
        ));
    }
    let source = match (path(&request.context)?, request.image.is_empty()) {
        (None, false) => Source::Image(request.image),
        (Some(context), true) if context.is_dir() => {
            let dockerfile = path(&request.dockerfile)?.unwrap_or_else(|| context.join("Dockerfile"));
            let target = Some(request.target).filter(|target| !target.is_empty());
            let inputs = Inputs { context, args: request.args, target, no_cache: request.no_cache };
            Source::Dockerfile(Dockerfile::read(&dockerfile).map_err(from_builder)?, inputs)
        }
        (Some(context), true) => {
            return Err(error!(Invalid, "{context:?} is not a folder; give a build context, or --image REF"));
        }
        _ => return Err(error!(Invalid, "give either an image or a context")),
    };
    Ok(BuildRequest {
        owner: OPERATOR.into(),
        name: request.name,
        source,
        docker_config: path(&request.docker_config)?,
        kernel: path(&request.kernel)?,
        backend: super::convert::backend(&request.backend)?,
        size: Size { cpus: request.cpus, memory_bytes: request.memory_bytes, disk_bytes: request.disk_bytes },
        reserved: None,
        egress: super::egress::rules(request.egress),
        sdk: None,
        build_secrets: request.build_secrets,
        init: request.init,
        start: request.start,
        ready: request.ready,
        timeout: Some(Duration::from_millis(request.timeout_ms)).filter(|timeout| !timeout.is_zero()),
    })
}

pub fn describe(home: &Home, template: TemplateRecord, tally: Tally) -> host::Template {
    let TemplateRecord { config, size, .. } = template;
    let (start, ready) = template.warm.map(|warm| (warm.start, warm.ready)).unwrap_or_default();
    let size = size.or(Size::DEFAULT);
    host::Template {
        size_bytes: airlock_common::files::size_on_disk(&home.entry(Folder::Images, &template.image)),
        name: template.name,
        owner: template.owner,
        image: template.image,
        source: template.source,
        created_unix_ms: template.created_ms,
        env: config.env,
        user: config.user,
        workdir: config.workdir,
        command: [config.entrypoint, config.cmd].concat(),
        init: template.startup.init,
        start,
        ready,
        cpus: size.cpus,
        memory_bytes: size.memory_bytes,
        disk_bytes: size.disk_bytes,
        steps_run: tally.ran,
        steps_cached: tally.cached,
    }
}
