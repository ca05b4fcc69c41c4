//! Gives the sandbox's variables to the programs that drop what they inherit: login shells, sudo, cron and services.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Mutex, PoisonError};

use crate::trust;
use crate::underlay::{AddedFile, Underlay};

pub type Variables = BTreeMap<String, String>;

/// This carries a command's PATH past `/etc/profile`, which resets it.
pub const PATH_COPY: &str = "AIRLOCK_PATH";
/// These differ from one user or session to the next.
const UNSHARED: [&str; 7] = ["HOME", "HOSTNAME", "LOGNAME", "PWD", "SHELL", "TERM", "USER"];

/// `service` clears the environment, and every init script reads this. The folder on PATH has the `runc` helper.
const INIT_SCRIPT_HOOK: &str = r#"airlock_path=$PATH
[ ! -r /etc/profile.d/00-airlock.sh ] || . /etc/profile.d/00-airlock.sh
PATH=/usr/local/sbin:$airlock_path
"#;

type Format = fn(&Variables) -> String;

#[derive(Default)]
pub struct EnvironmentFiles {
    files: Vec<(AddedFile, Format)>,
    given: Mutex<Option<Variables>>,
}

impl EnvironmentFiles {
    pub fn create(underlay: &Underlay) -> Self {
        if underlay.image_has("/lib/lsb") {
            underlay.add_file("/lib/lsb/init-functions.d/00-airlock", 0o644, INIT_SCRIPT_HOOK.as_bytes());
        }
        let formats: [(&str, u32, Format); 3] = [
            ("/etc/environment", 0o644, for_pam),
            ("/etc/profile.d/00-airlock.sh", 0o644, for_shells),
            ("/etc/sudoers.d/00-airlock", 0o440, for_sudo),
        ];
        let add = |(path, mode, format)| {
            Some((underlay.add_file(path, mode, &underlay.original(path).unwrap_or_default())?, format))
        };
        Self { files: formats.into_iter().filter_map(add).collect(), given: Mutex::default() }
    }

    pub fn is_current(&self, given: &Variables) -> bool {
        self.given.lock().unwrap_or_else(PoisonError::into_inner).as_ref() == Some(given)
    }

    /// Returns the variables that it has written. It reads the disk.
    pub fn write(&self, given: Variables) -> io::Result<Variables> {
        let mut variables: Variables =
            trust::ENVIRONMENT.map(|(name, value)| (name.into(), value.into())).into();
        for (name, value) in given.iter().filter(|(name, _)| is_shared(name)) {
            variables.insert(name.clone(), trust::redirect(name, value).unwrap_or_else(|| value.clone()));
        }
        self.files.iter().try_for_each(|(file, format)| file.set_tail(&format(&variables)))?;
        *self.given.lock().unwrap_or_else(PoisonError::into_inner) = Some(given);
        Ok(variables)
    }
}

fn is_shared(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && !UNSHARED.contains(&name)
}

/// PAM's format has no escapes, and older versions stop reading at a long line.
fn for_pam(variables: &Variables) -> String {
    let fits = |line: &String| line.len() < 1024 && line.matches(['#', '"', '\n']).count() == 3;
    variables.iter().map(|(name, value)| format!("{name}=\"{value}\"\n")).filter(fits).collect()
}

/// A value that the shell has inherited wins.
fn for_shells(variables: &Variables) -> String {
    let mut script = String::new();
    for (name, value) in variables {
        let export = format!("export {name}='{}'\n", value.replace('\'', r"'\''"));
        script += &if name == "PATH" { export } else { format!("[ -n \"${{{name}+set}}\" ] || {export}") };
    }
    script + &format!("PATH=${{{PATH_COPY}:-$PATH}}\n")
}

/// sudo still finds the system's programs, after the image's.
fn for_sudo(variables: &Variables) -> String {
    let is_plain =
        |path: &&String| path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/:._-+@".contains(&byte));
    let path = variables.get("PATH").filter(is_plain);
    let path = path.map(|path| format!("Defaults secure_path=\"{path}:/usr/sbin:/usr/bin:/sbin:/bin\"\n"));
    let kept = variables.keys().filter(|name| *name != "PATH");
    kept.map(|name| format!("Defaults env_keep += \"{name}\"\n")).chain(path).collect()
}

pub fn for_systemd(variables: &Variables) -> String {
    let escape = |value: &str| {
        value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
            .replace('\r', r"\r")
            .replace('%', "%%")
    };
    variables
        .iter()
        .map(|(name, value)| format!("DefaultEnvironment=\"{name}={}\"\n", escape(value)))
        .collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_value_stays_text(value in "[a'\"`$(){}\\\\#% \n;é]{0,12}") {
            let variables = Variables::from(["A", "PATH"].map(|name| (name.into(), value.clone())));
            let script = for_shells(&variables) + r#"printf %s "$A|$PATH""#;
            let output = Command::new("/bin/sh").env_clear().args(["-c", &script]).output().unwrap();
            prop_assert_eq!(String::from_utf8(output.stdout).unwrap(), format!("{value}|{value}"));
            let ending = format!("=\"{value}\"");
            prop_assert!(for_pam(&variables).lines().all(|line| line.ends_with(&ending)));
            prop_assert!(for_sudo(&variables).lines().all(|line| line.matches('"').count() == 2));
            prop_assert_eq!(for_systemd(&variables).lines().count(), 2);
        }
    }
}
