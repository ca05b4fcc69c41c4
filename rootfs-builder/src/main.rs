//! `airlock-rootfs`: the builder alone, for those who start VMs by other means.

use std::error::Error as StdError;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use airlock_image::Dockerfile;
use airlock_rootfs_builder::{self as builder, Builder, Error, Host, Inputs, Run, Sources, Template};
use clap::Parser;

/// Write a kernel, an initramfs with Airlock's agent, and a root image into a folder.
/// With neither an image nor a context, the root is Debian, as in the template `base`
#[derive(Parser)]
#[command(name = "airlock-rootfs", version)]
struct Args {
    /// The folder to write to
    out: PathBuf,
    /// A folder with a Dockerfile that has no RUN
    context: Option<PathBuf>,
    /// REGISTRY/NAME:TAG, NAME@DIGEST, oci:DIR[:TAG] or docker-archive:FILE
    #[arg(long, value_name = "REF", conflicts_with = "context")]
    image: Option<String>,
    /// [default: Dockerfile, in the context]
    #[arg(short, long, value_name = "DOCKERFILE", requires = "context")]
    file: Option<PathBuf>,
    /// A kernel that needs no modules, or the folder of an earlier build [default: Debian's]
    #[arg(long, value_name = "PATH")]
    kernel: Option<PathBuf>,
    /// Keep layers here for later builds
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// The Debian mirror
    #[arg(long, value_name = "URL")]
    mirror: Option<String>,
}

struct StandaloneHost;

fn report(line: &str) {
    let _ = writeln!(std::io::stderr(), "airlock-rootfs: {line}");
}

impl Host for StandaloneHost {
    fn progress(&self, line: &str) {
        report(line);
    }

    fn stopped(&self) -> bool {
        false
    }

    fn template(&self, name: &str) -> Result<Option<Template>, Error> {
        match name {
            "base" => Err(Error::Host("only `airlock template build` has templates".into())),
            _ => Ok(None),
        }
    }

    fn run(&self, _: &Run, _: &Path, _: &mut dyn Write) -> Result<(), Error> {
        Err(Error::Host("RUN needs a sandbox; use `airlock template build`".into()))
    }
}

fn main() -> ExitCode {
    build(Args::parse()).map_or_else(
        |error| {
            report(&error.to_string());
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Files move into `out` only when all are ready, so a failure leaves an earlier build as it was.
fn build(args: Args) -> Result<(), Box<dyn StdError>> {
    let writing = |error| format!("writing to {}: {error}", args.out.display());
    fs::create_dir_all(&args.out).map_err(writing)?;
    let scratch = tempfile::tempdir_in(&args.out).map_err(writing)?;
    let scratch = &std::path::absolute(scratch.path())?;
    let debian = builder::Debian { mirror: args.mirror };

    let sources = Sources { this_host: true, docker_config: builder::docker_config(), ..Sources::default() };
    let builder =
        Builder::new(&StandaloneHost, sources, &args.cache.unwrap_or(scratch.join("cache")), scratch)?;
    let rootfs = match (args.image, args.context) {
        (Some(reference), _) => Some(builder.image(&reference)?),
        (None, Some(context)) => {
            let dockerfile = Dockerfile::read(&args.file.unwrap_or(context.join("Dockerfile")))?;
            Some(builder.dockerfile(&dockerfile, &Inputs { context, ..Inputs::default() })?)
        }
        (None, None) => None,
    };
    let config = rootfs.as_ref().map(|rootfs| rootfs.config.clone()).unwrap_or_default();
    match rootfs {
        Some(rootfs) => builder.write(rootfs, &scratch.join(builder::ROOT_FILE))?,
        None => builder::build_base(&debian, scratch, scratch, &report)?,
    }
    match args.kernel {
        Some(kernel) => builder::copy_kernel(&kernel, scratch)?,
        None if scratch.join(builder::KERNEL_FILE).exists() => {}
        None => builder::build_kernel(&debian, scratch, scratch, &report)?,
    }
    builder::write_initramfs(&scratch.join(builder::MODULES_FILE), &scratch.join("initramfs"))?;
    fs::write(scratch.join("config.json"), serde_json::to_vec_pretty(&config)?).map_err(writing)?;
    for file in [builder::KERNEL_FILE, builder::MODULES_FILE, builder::ROOT_FILE, "initramfs", "config.json"]
    {
        fs::set_permissions(scratch.join(file), fs::Permissions::from_mode(0o644)).map_err(writing)?;
        fs::rename(scratch.join(file), args.out.join(file)).map_err(writing)?;
    }
    Ok(())
}
