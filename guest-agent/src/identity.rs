//! What makes a restored guest its own: the clock, fresh entropy, a hostname and a machine id.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use airlock_protocol::guest::Identity;
use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use nix::unistd::sethostname;

const OWN_ADDRESS: &str = "127.0.1.1\t";

/// Files in memory that are mounted over their namesakes in /etc, so binding never waits on the disk.
pub struct IdentityFiles {
    hostname: File,
    hosts: File,
    machine_id: File,
    resolver: File,
    random: File,
    bound: std::sync::Mutex<String>,
}

impl IdentityFiles {
    pub fn create(folder: &Path) -> io::Result<Self> {
        let create = |name| File::create_new(folder.join(name));
        let files = Self {
            hostname: create("hostname")?,
            hosts: create("hosts")?,
            machine_id: create("machine-id")?,
            resolver: create("resolv.conf")?,
            random: File::open("/dev/urandom")?,
            bound: Default::default(),
        };
        replace(&files.hosts, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")?;
        replace(&files.resolver, &format!("nameserver {}\n", airlock_protocol::net::GATEWAY))?;
        Ok(files)
    }

    pub fn mount_in_etc(&self) -> anyhow::Result<()> {
        fs::create_dir_all("/etc")?;
        let files = [
            (&self.hostname, "/etc/hostname"),
            (&self.hosts, "/etc/hosts"),
            (&self.machine_id, "/etc/machine-id"),
            (&self.resolver, "/etc/resolv.conf"),
        ];
        for (file, target) in files {
            if !fs::symlink_metadata(target).is_ok_and(|old| old.is_file()) {
                let _ = fs::remove_file(target);
                File::create(target).with_context(|| format!("making {target}"))?;
            }
            let source = format!("/proc/self/fd/{}", file.as_raw_fd());
            mount(Some(source.as_str()), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
                .map_err(io::Error::from)
                .with_context(|| format!("mounting {target}"))?;
        }
        Ok(())
    }

    pub fn set_clock(&self, unix_nanos: u64) -> io::Result<()> {
        Ok(clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::from_duration(Duration::from_nanos(unix_nanos)))?)
    }

    pub fn bind(&self, identity: &Identity) -> io::Result<()> {
        crate::ioctl::reseed(&self.random, &identity.entropy)?;
        // The same sandbox again, after a resume: a hostname that the workload has set is kept.
        let mut bound = self.bound.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if *bound == identity.hostname {
            return Ok(());
        }
        bound.clone_from(&identity.hostname);
        sethostname(&identity.hostname)?;
        replace(&self.hostname, &format!("{}\n", identity.hostname))?;
        replace(&self.machine_id, &format!("{}\n", identity.machine_id))?;
        let mut hosts = vec![0; self.hosts.metadata()?.len() as usize];
        self.hosts.read_exact_at(&mut hosts, 0)?;
        replace(&self.hosts, &with_hostname(&String::from_utf8_lossy(&hosts), &identity.hostname))
    }
}

fn replace(file: &File, text: &str) -> io::Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}

/// Keeps the lines that the workload added to /etc/hosts.
fn with_hostname(hosts: &str, hostname: &str) -> String {
    let own = format!("{OWN_ADDRESS}{hostname}");
    let others = hosts.lines().filter(|line| !line.starts_with(OWN_ADDRESS));
    others.chain([own.as_str()]).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn a_new_hostname_replaces_only_the_old_one() {
    assert_eq!(with_hostname("127.0.1.1\told\n10.0.0.1 db", "new"), "10.0.0.1 db\n127.0.1.1\tnew\n");
}
