//! Loads a module when the kernel asks for one. It reads the text indexes that `depmod` writes.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

/// The kernel unpacks the module itself.
const COMPRESSED_FILE: ModuleInitFlags = ModuleInitFlags::from_bits_retain(4);

/// The kernel passes `-q -- NAME`.
pub fn run(arguments: &[OsString]) -> Result<()> {
    let wanted = arguments.last().and_then(|name| name.to_str()).context("give a module's name")?;
    let dir = Path::new("/lib/modules").join(fs::read_to_string("/proc/sys/kernel/osrelease")?.trim());
    let read = |name| fs::read_to_string(dir.join(name)).with_context(|| format!("reading {name}"));
    let dependencies = read("modules.dep")?;
    let aliases = read("modules.alias")?;
    let modules = find(wanted, &aliases, &dependencies);
    // Of several modules with one alias, some may need a feature that this CPU lacks.
    let outcomes: Vec<_> =
        modules.iter().map(|files| files.iter().try_for_each(|file| load(&dir, file))).collect();
    outcomes.into_iter().reduce(Result::or).unwrap_or_else(|| bail!("no module is named {wanted}"))
}

/// Returns the files of each module that has this name or alias, in the order in which they load.
fn find<'a>(wanted: &str, aliases: &str, dependencies: &'a str) -> Vec<Vec<&'a str>> {
    let aliased = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    let mut names: Vec<_> =
        aliased.filter(|(pattern, _)| matches(pattern, wanted)).map(|(_, name)| name).collect();
    names.push(wanted);
    let files = |line: &'a str| {
        let (file, needed) = line.split_once(':')?;
        let name = file.rsplit('/').next()?.split('.').next()?;
        let is_wanted = names.iter().any(|wanted| matches(name, wanted));
        is_wanted.then(|| needed.split_whitespace().rev().chain([file]).collect())
    };
    dependencies.lines().filter_map(files).collect()
}

/// `-` and `_` are the same. Only the aliases of hardware have a wildcard before their end.
fn matches(pattern: &str, name: &str) -> bool {
    let prefix = pattern.trim_end_matches('*');
    let is_same = |(a, b): (u8, u8)| a == b || b"-_".contains(&a) && b"-_".contains(&b);
    (name.len() == prefix.len() || name.len() > prefix.len() && prefix != pattern)
        && prefix.bytes().zip(name.bytes()).all(is_same)
}

fn load(dir: &Path, file: &str) -> Result<()> {
    let name =
        file.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or(file).replace('-', "_");
    if fs::read_to_string(format!("/sys/module/{name}/initstate")).is_ok_and(|state| state.trim() == "live") {
        return Ok(());
    }
    let flags = if file.ends_with(".ko") { ModuleInitFlags::empty() } else { COMPRESSED_FILE };
    match finit_module(File::open(dir.join(file))?, c"", flags) {
        Ok(()) | Err(Errno::EEXIST) => Ok(()),
        Err(error) => bail!("loading {name}: {error}"),
    }
}

#[test]
fn an_alias_or_a_name_gives_the_dependencies_first() {
    let aliases = "# Comment\nalias rtnl-link-bridge bridge\nalias block-major-7-* loop\n";
    let dependencies = "net/bridge.ko.xz: net/stp.ko.xz net/llc.ko.xz\nblock/loop.ko.xz:\nmd/dm-mod.ko.xz:\n";
    let find = |wanted| find(wanted, aliases, dependencies).concat();
    assert_eq!(find("rtnl-link-bridge"), ["net/llc.ko.xz", "net/stp.ko.xz", "net/bridge.ko.xz"]);
    assert_eq!([find("block-major-7-0"), find("dm_mod")], [["block/loop.ko.xz"], ["md/dm-mod.ko.xz"]]);
    assert!(["rtnl-link", "loopy", "block-major-70", ""].iter().all(|wanted| find(wanted).is_empty()));
}
