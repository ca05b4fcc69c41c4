//! Describes the host for a report that its user may publish, so nothing here names the host or a person.

use std::fs;

use airlock_common::home::Home;
use airlock_common::{procfs, units};
use airlock_vmm::Finding;

pub fn describe(home: &Home) -> [(&'static str, Finding); 4] {
    let uname = rustix::system::uname();
    let system = field("/etc/os-release", "PRETTY_NAME", '=');
    let user = if rustix::process::geteuid().is_root() { "root" } else { "not root" };
    let is_virtual = field("/proc/cpuinfo", "flags", ':').split(' ').any(|flag| flag == "hypervisor");
    let hardware = format!(
        "{} x {}, {} of memory, {}",
        procfs::cpus(),
        field("/proc/cpuinfo", "model name", ':'),
        units::size(procfs::total_memory()),
        if is_virtual { "itself a VM" } else { "bare metal" }
    );
    [
        ("airlock", format!("{}, {user}", env!("CARGO_PKG_VERSION"))),
        ("system", format!("{}, Linux {}", system.trim_matches('"'), uname.release().to_string_lossy())),
        ("hardware", hardware),
        ("file system", file_system(home).unwrap_or_else(|| "unknown".into())),
    ]
    .map(|(name, detail)| (name, Finding::Good(detail)))
}

fn field(path: &str, name: &str, separator: char) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    let found =
        text.lines().filter_map(|line| line.split_once(separator)).find(|(key, _)| key.trim() == name);
    found.map_or("unknown", |(_, value)| value.trim()).into()
}

fn file_system(home: &Home) -> Option<String> {
    let path = home.path().canonicalize().ok()?;
    let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').skip(1);
        Some((fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let innermost = mounts.filter(|(point, _)| path.starts_with(point)).max_by_key(|(point, _)| point.len());
    innermost.map(|(_, kind)| kind.into())
}

/// Takes out the paths that hold a user's name, and the logins in URLs.
pub fn anonymize(text: &str, home: &Home) -> String {
    let mut text = text.replace(&*home.path().to_string_lossy(), "$AIRLOCK_HOME");
    if let Some(own) = std::env::home_dir().filter(|own| own.parent().is_some()) {
        text = text.replace(&format!("{}/", own.display()), "~/");
    }
    without_logins(&text)
}

pub fn without_logins(text: &str) -> String {
    let clean = |word: &str| {
        let (scheme, rest) = word.split_once("://")?;
        Some(format!("{scheme}://{}", rest.rsplit_once('@')?.1))
    };
    text.split(' ').map(|word| clean(word).unwrap_or_else(|| word.into())).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_report_has_no_password_and_no_path_of_the_home() {
    let home = Home::at("/srv/ann/airlock".as_ref()).unwrap();
    assert_eq!(
        anonymize("/srv/ann/airlock/vms: https://ann:p@ss@example.com/a failed", &home),
        "$AIRLOCK_HOME/vms: https://example.com/a failed"
    );
}
