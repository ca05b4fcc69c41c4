//! Turns a `Command` into a running child: its user, environment, working directory and program.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::os::fd::AsFd;

use airlock_protocol::Describe;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Command, Failure};
use nix::errno::Errno;
use rustix::process::{Gid, Uid};

use super::cgroup::Leaf;
use super::namespaces::Namespaces;
use super::spawn::{Child, SpawnError, SpawnOptions, spawn};
use super::stdio::{self, AgentEnds};
use crate::account::Account;
use crate::environment::PATH_COPY;
use crate::trust;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// This waits on the disk, so it must not run on the agent's main thread.
pub fn launch(
    command: &Command,
    leaf: &Leaf,
    namespaces: Namespaces,
    is_build_step: bool,
) -> Result<(Child, AgentEnds), Failure> {
    let account = Account::find(&command.user)?;
    // An empty command means a login shell.
    let login_shell = [account.shell.clone().into_bytes(), b"-l".to_vec()];
    let argv = if command.argv.is_empty() { &login_shell[..] } else { &command.argv };
    let mut env = environment(command, &account);
    // A step may add to the file that such a variable names, and that must reach the image.
    if !is_build_step {
        env.iter_mut().for_each(add_ca);
    }
    let path = env.iter().find_map(|entry| entry.strip_prefix(b"PATH=")).unwrap_or_default();
    let dirs = match command.cwd.as_slice() {
        [] => vec![account.home.clone().into_bytes(), b"/".to_vec()],
        [b'/', ..] => vec![command.cwd.clone()],
        relative => vec![[account.home.as_bytes(), b"/", relative].concat()],
    };

    let (child_ends, agent_ends) = stdio::open(command, &account).describe("opening the command's stdio")?;
    let options = SpawnOptions {
        programs: c_strings(&candidate_paths(&argv[0], path))?,
        argv: c_strings(argv)?,
        env: c_strings(&env)?,
        dirs: c_strings(&dirs)?,
        cgroup_procs: leaf.procs.as_fd(),
        namespaces,
        stdio: child_ends.each_ref().map(AsFd::as_fd),
        terminal: command.terminal.is_some(),
        uid: Uid::from_raw(account.uid),
        gid: Gid::from_raw(account.gid),
        groups: account.groups.iter().copied().map(Gid::from_raw).collect(),
    };
    let program = String::from_utf8_lossy(&argv[0]);
    let with_kind = |kind: Kind| move |failure: Failure| Failure::new(kind, failure.message);
    match spawn(&options) {
        Ok(child) => Ok((child, agent_ends)),
        Err(SpawnError::Setup(error)) => Err(error).describe(format_args!("starting {program}")),
        Err(SpawnError::Chdir(error)) => Err(error)
            .describe(format_args!("can't work in {}", String::from_utf8_lossy(&dirs[0])))
            .map_err(with_kind(Kind::Invalid)),
        Err(SpawnError::Exec(Errno::ENOENT)) => {
            Err(Failure::new(Kind::CommandNotFound, format!("{program}: command not found")))
        }
        Err(SpawnError::Exec(error)) => {
            Err(error).describe(format_args!("can't run {program}")).map_err(with_kind(Kind::NotExecutable))
        }
    }
}

fn environment(command: &Command, account: &Account) -> Vec<Vec<u8>> {
    let mut defaults = vec![
        format!("PATH={DEFAULT_PATH}"),
        format!("HOME={}", account.home),
        format!("USER={}", account.name),
        format!("LOGNAME={}", account.name),
        format!("SHELL={}", account.shell),
        "LANG=C.UTF-8".into(),
    ];
    defaults.extend(trust::ENVIRONMENT.map(|(name, value)| format!("{name}={value}")));
    if command.terminal.is_some() {
        defaults.push("TERM=xterm-256color".into());
    }
    let path = command.env.iter().rev().find_map(|entry| entry.strip_prefix(b"PATH="));
    let path_copy = path.map(|path| [PATH_COPY.as_bytes(), b"=", path].concat());
    let all =
        defaults.into_iter().map(String::into_bytes).chain(command.env.iter().cloned()).chain(path_copy);
    let by_name: BTreeMap<Vec<u8>, Vec<u8>> =
        all.map(|entry| (entry.iter().copied().take_while(|&byte| byte != b'=').collect(), entry)).collect();
    by_name.into_values().collect()
}

fn add_ca(entry: &mut Vec<u8>) {
    if let Some((name, path)) = str::from_utf8(entry).ok().and_then(|entry| entry.split_once('='))
        && let Some(copy) = trust::redirect(name, path)
    {
        *entry = format!("{name}={copy}").into_bytes();
    }
}

fn candidate_paths(name: &[u8], path: &[u8]) -> Vec<Vec<u8>> {
    if name.is_empty() || name.contains(&b'/') {
        return vec![name.to_vec()];
    }
    let dirs = path.split(|&byte| byte == b':').map(|dir| if dir.is_empty() { b"." } else { dir });
    dirs.map(|dir| [dir, b"/", name].concat()).collect()
}

fn c_strings(strings: &[Vec<u8>]) -> Result<Vec<CString>, Failure> {
    let converted: Result<_, _> = strings.iter().map(|bytes| CString::new(bytes.as_slice())).collect();
    converted.map_err(|_| Failure::new(Kind::Invalid, "an argument, variable or path holds a NUL byte"))
}
