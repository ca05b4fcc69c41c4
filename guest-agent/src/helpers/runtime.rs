//! Stands in for `runc` and `crun`. It gives a container the gateway's CA, and then runs the real one.
//!
//! The CA comes by variables, and by files under the container's /dev. So it is in no layer, and nothing is mounted
//! over a file that a package would replace.

use std::ffi::{OsStr, OsString};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use airlock_protocol::CA_FILE;
use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::trust::{self, BUNDLE};

const SYSTEM_PATH: &str = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// A container finds its files here.
const MOUNT_POINT: &str = "/dev/.airlock";
const ROOTS: &str = "roots.pem";
const GATEWAY: &str = "gateway.pem";
const APT_CONFIG: &str = "apt.conf";

pub fn run(name: &str, arguments: &[OsString], own_binary: &Path) -> Result<()> {
    let path = format!("{}:{SYSTEM_PATH}", std::env::var("PATH").unwrap_or_default());
    // Podman takes the first runtime whose path exists, and both of these always do.
    let mut candidates = [name, "runc", "crun"]
        .into_iter()
        .flat_map(|name| path.split(':').map(move |dir| Path::new(dir).join(name)));
    let real = candidates
        .find(|path| path.is_absolute() && fs::canonicalize(path).is_ok_and(|real| real != own_binary))
        .context("it is not installed; this program only passes its arguments on")?;
    // A container without the CA still works, apart from the hosts that the gateway inspects.
    let _ = match arguments
        .iter()
        .find_map(|word| ["create", "run", "exec"].into_iter().find(|verb| word == verb))
    {
        Some("exec") => {
            option(arguments, "--process", "-p").map_or(Ok(()), |file| edit(&file, add_variables))
        }
        Some(_) => {
            let bundle =
                std::path::absolute(option(arguments, "--bundle", "-b").unwrap_or_else(|| ".".into()))?;
            edit(&bundle.join("config.json"), |spec| add_ca(&bundle, spec))
        }
        None => Ok(()),
    };
    Err(Command::new(&real).args(arguments).exec()).with_context(|| format!("running {}", real.display()))
}

fn option(arguments: &[OsString], long: &str, short: &str) -> Option<PathBuf> {
    let joined = arguments.iter().find_map(|word| word.to_str()?.strip_prefix(long)?.strip_prefix('='));
    let apart = arguments.windows(2).find(|pair| pair[0] == long || pair[0] == short).map(|pair| &*pair[1]);
    joined.map(OsStr::new).or(apart).map(PathBuf::from)
}

fn edit(file: &Path, change: impl FnOnce(&mut Value) -> Option<()>) -> Result<()> {
    let mut document = serde_json::from_slice(&fs::read(file)?)?;
    change(&mut document).context("it has an unknown form")?;
    let draft = file.with_extension("draft");
    fs::write(&draft, document.to_string())?;
    fs::set_permissions(&draft, file.metadata()?.permissions())?;
    Ok(fs::rename(draft, file)?)
}

/// Returns each variable, with the name of its file.
fn variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    let usual = trust::ENVIRONMENT.map(|(name, path)| (name, if path == BUNDLE { ROOTS } else { GATEWAY }));
    usual
        .into_iter()
        .chain(trust::OTHER_VARIABLES.map(|name| (name, ROOTS)))
        .chain([("APT_CONFIG", APT_CONFIG)])
}

fn add_variables(process: &mut Value) -> Option<()> {
    let env = process.as_object_mut()?.entry("env").or_insert(json!([])).as_array_mut()?;
    for (name, file) in variables() {
        if !env.iter().any(|entry| value_of(entry, name).is_some()) {
            env.push(format!("{name}={MOUNT_POINT}/{file}").into());
        }
    }
    Some(())
}

fn value_of<'a>(entry: &'a Value, name: &str) -> Option<&'a str> {
    entry.as_str()?.strip_prefix(name)?.strip_prefix('=')
}

/// The container keeps its own roots, and those that its own variables name.
fn add_ca(bundle: &Path, spec: &mut Value) -> Option<()> {
    let ca = fs::read_to_string(CA_FILE).ok()?;
    let root = bundle.join(spec["root"]["path"].as_str()?);
    let dir = bundle.join("airlock");
    fs::create_dir_all(&dir).and_then(|()| fs::set_permissions(&dir, Permissions::from_mode(0o755))).ok()?;
    let write = |name: &str, text: &str| {
        let path = dir.join(name);
        fs::write(&path, text).and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o644))).ok()
    };
    let own_roots = trust::bundles().find_map(|path| trust::with_ca(&root, path, &ca));
    write(ROOTS, &own_roots.or_else(|| fs::read_to_string(BUNDLE).ok())?)?;
    write(GATEWAY, &ca)?;
    write(APT_CONFIG, &format!("Acquire::https::CaInfo \"{MOUNT_POINT}/{ROOTS}\";\n"))?;

    for entry in spec.pointer_mut("/process/env").and_then(Value::as_array_mut).into_iter().flatten() {
        let merged = variables()
            .find_map(|(name, _)| Some((name, trust::with_ca(&root, value_of(entry, name)?, &ca)?)));
        if let Some((name, roots)) = merged {
            write(&format!("{name}.pem"), &roots)?;
            *entry = format!("{name}={MOUNT_POINT}/{name}.pem").into();
        }
    }
    add_variables(spec.get_mut("process")?)?;
    let mount = json!({"destination": MOUNT_POINT, "type": "bind", "source": dir.to_str()?, "options": ["bind", "ro"]});
    let mounts = spec.get_mut("mounts")?.as_array_mut()?;
    mounts.retain(|old| *old != mount);
    mounts.push(mount);
    Some(())
}

#[test]
fn options_are_found_in_each_form() {
    for words in ["--root /r create --bundle /b id", "create -b /b id", "run --bundle=/b id"] {
        let arguments: Vec<OsString> = words.split(' ').map(OsString::from).collect();
        assert_eq!(option(&arguments, "--bundle", "-b"), Some("/b".into()));
        assert_eq!(option(&arguments, "--process", "-p"), None);
    }
}
