//! `template`: builds, lists and removes templates.

use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use airlock_client::Client;
use airlock_client::internal::{absolute_reference, docker_config, reply_of};
use airlock_common::config::BackendChoice;
use airlock_common::error::{Context, Result, unexpected};
use airlock_common::{api_level, text, units};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{self, BuildTemplateRequest, TemplateRef, step};
use clap::{ArgGroup, Args, Subcommand};
use serde_json::{Value, json};

use crate::build_secret::{self, BuildSecret};
use crate::client::{connect, for_each};
use crate::egress_flags::EgressFlags;
use crate::flags::{Format, KeyValue, SizeFlags, backend_name, parse_variable};
use crate::print;

#[derive(Subcommand)]
pub enum TemplateAction {
    /// Make a template of an image or a Dockerfile, and print its name
    Build(Box<BuildFlags>),
    /// List templates
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
        /// Print only names
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
    },
    /// Remove templates. What came from them is not affected, and `gc` frees their files
    Rm {
        #[arg(required = true, value_name = "TEMPLATE")]
        templates: Vec<String>,
    },
}

#[derive(Args)]
#[command(group(ArgGroup::new("source").required(true)))]
pub struct BuildFlags {
    name: String,
    /// The folder that has the Dockerfile, and that COPY reads
    #[arg(group = "source", value_name = "DIR")]
    context: Option<PathBuf>,
    /// REGISTRY/NAME:TAG, NAME@DIGEST, oci:DIR[:TAG] or docker-archive:FILE
    #[arg(long, group = "source", value_name = "REF")]
    image: Option<String>,
    /// [default: Dockerfile, in DIR]
    #[arg(short, long, conflicts_with = "image", value_name = "DOCKERFILE")]
    file: Option<PathBuf>,
    /// Set an ARG. A bare NAME takes its value from here
    #[arg(long, conflicts_with = "image", value_name = "NAME=VALUE", value_parser = parse_variable)]
    build_arg: Vec<KeyValue>,
    /// A value for RUN --mount=type=secret: id=NAME,src=FILE or id=NAME,env=VARIABLE. Unlike a --secret, it enters
    /// the step's VM
    #[arg(long, conflicts_with = "image", value_name = "id=NAME,...", value_parser = BuildSecret::parse)]
    build_secret: Vec<BuildSecret>,
    /// The stage to end with [default: the last]
    #[arg(long, conflicts_with = "image", value_name = "STAGE")]
    target: Option<String>,
    /// Do every step again
    #[arg(long, conflicts_with = "image")]
    no_cache: bool,
    /// Boot the image's own init, such as systemd
    #[arg(long)]
    init: bool,
    /// A shell command to start before the snapshot, so that sandboxes begin with it running
    #[arg(long, value_name = "CMD")]
    start: Option<String>,
    /// A shell command that is tried until it succeeds, and then the snapshot is taken
    #[arg(long, value_name = "CMD")]
    ready: Option<String>,
    /// The limit for each RUN or download [default: 1h], and for getting ready [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = units::parse_time)]
    timeout: Option<Duration>,
    /// A kernel that needs no modules, or a folder from airlock-rootfs [default: Debian's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
    #[command(flatten, next_help_heading = "The size of RUN's VMs, and the default of its sandboxes")]
    size: SizeFlags,
    #[command(flatten, next_help_heading = "What RUN, ADD and --start may reach")]
    egress: EgressFlags,
}

pub async fn manage(action: TemplateAction, backend: Option<BackendChoice>) -> Result<u8> {
    match action {
        TemplateAction::Build(flags) => build(*flags, backend).await.map(|()| 0),
        TemplateAction::Ls { format, quiet } => list(format, quiet).await.map(|()| 0),
        TemplateAction::Rm { templates } => {
            for_each(templates, async |client, name| {
                reply_of(client.api().remove_template(TemplateRef { name: absolute_reference(&name) }).await)
            })
            .await
        }
    }
}

async fn build(flags: BuildFlags, backend: Option<BackendChoice>) -> Result<()> {
    let absolute = |path: Option<PathBuf>| {
        let path = path.map(std::path::absolute).transpose().context("finding a path")?;
        Result::<_>::Ok(path.unwrap_or_default().into_os_string().into_vec())
    };
    let request = BuildTemplateRequest {
        name: flags.name,
        image: absolute_reference(&flags.image.unwrap_or_default()),
        context: absolute(flags.context)?,
        dockerfile: absolute(flags.file)?,
        args: flags.build_arg.into_iter().collect(),
        build_secrets: build_secret::read_all(&flags.build_secret)?,
        target: flags.target.unwrap_or_default(),
        no_cache: flags.no_cache,
        init: flags.init,
        start: flags.start.unwrap_or_default(),
        ready: flags.ready.unwrap_or_default(),
        timeout_ms: flags.timeout.map_or(0, units::millis),
        kernel: absolute(flags.kernel)?,
        docker_config: docker_config(),
        backend: backend_name(backend),
        cpus: flags.size.cpus.unwrap_or(0),
        memory_bytes: flags.size.memory.unwrap_or(0),
        disk_bytes: flags.size.disk.unwrap_or(0),
        egress: Some(flags.egress.into_message()),
    };
    let built = run_build(&connect().await?, request).await?;
    if flags.format.json {
        let mut json = to_json(&built);
        json["steps_run"] = built.steps_run.into();
        json["steps_cached"] = built.steps_cached.into();
        print::json(json);
    } else {
        print::line(built.name);
    }
    Ok(())
}

pub async fn run_build(client: &Client, request: BuildTemplateRequest) -> Result<host::Template> {
    let level = (request.init || !request.build_secrets.is_empty()).then_some(2);
    let mut steps = reply_of(client.api().build_template(api_level::request(request, level)).await)?;
    match client.next_result(&mut steps).await? {
        Some(step::Kind::Template(built)) => Ok(built),
        _ => Err(unexpected()),
    }
}

fn to_json(template: &host::Template) -> Value {
    json!({
        "name": template.name,
        "owner": template.owner,
        "image": template.image,
        "source": print::non_empty(&template.source),
        "size_bytes": template.size_bytes,
        "created": print::timestamp(template.created_unix_ms),
        "env": template.env,
        "user": print::non_empty(&template.user),
        "workdir": print::non_empty(&template.workdir),
        "command": template.command,
        "init": template.init,
        "start": print::non_empty(&template.start),
        "ready": print::non_empty(&template.ready),
        "cpus": template.cpus,
        "memory_bytes": template.memory_bytes,
        "disk_bytes": template.disk_bytes,
    })
}

async fn list(format: Format, quiet: bool) -> Result<()> {
    let templates = reply_of(connect().await?.api().list_templates(Empty {}).await)?.templates;
    let name = |template: &host::Template| text::escape(template.name.as_bytes());
    if format.json {
        print::json(templates.iter().map(to_json).collect::<Value>());
    } else if quiet {
        templates.iter().map(name).for_each(print::line);
    } else {
        let rows = templates.into_iter().map(|t| {
            let image = t.image.chars().take(12).collect();
            [name(&t), image, units::size(t.size_bytes), print::age(t.created_unix_ms), t.source]
        });
        print::table(["NAME", "IMAGE", "SIZE", "BUILT", "SOURCE"], rows);
    }
    Ok(())
}
