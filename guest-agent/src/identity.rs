//! Gives a booted or restored guest its clock, fresh entropy, hostname and machine id.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use airlock_protocol::guest::Identity;
use anyhow::Context;
use nix::mount::{MsFlags, mount};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::time::TimeSpec;
use nix::time::{ClockId, clock_settime};
use nix::unistd::sethostname;

const HOSTNAME_PREFIX: &str = "127.0.1.1\t";

/// These tmpfs files are bind-mounted into /etc, so that updating them never waits on the disk.
pub struct IdentityFiles {
    hostname: File,
    hosts: File,
    machine_id: File,
    resolver: File,
    /// These keep the workload's edits to `hosts` and `resolver` on the disk. They are empty until it makes one.
    saved_hosts: File,
    saved_resolver: File,
    random: File,
    applied_hostname: std::sync::Mutex<String>,
}

impl IdentityFiles {
    pub fn create(dir: &Path, disk: &Path) -> io::Result<Self> {
        let create = |name| File::create_new(dir.join(name));
        // A disk that has run out of inodes must still boot.
        let saved = |name: &str| {
            let open = |path| File::options().read(true).write(true).create(true).truncate(false).open(path);
            open(disk.join(name)).or_else(|_| open(dir.join(name).with_extension("saved")))
        };
        let files = Self {
            hostname: create("hostname")?,
            hosts: create("hosts")?,
            machine_id: create("machine-id")?,
            resolver: create("resolv.conf")?,
            saved_hosts: saved("hosts")?,
            saved_resolver: saved("resolv.conf")?,
            random: File::open("/dev/urandom")?,
            applied_hostname: Default::default(),
        };
        overwrite(&files.hosts, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")?;
        overwrite(&files.resolver, &format!("nameserver {}\n", airlock_protocol::net::GATEWAY))?;
        for (file, saved) in files.editable() {
            if saved.metadata()?.len() > 0 {
                overwrite(file, &read(saved)?)?;
            }
        }
        Ok(files)
    }

    fn editable(&self) -> [(&File, &File); 2] {
        [(&self.hosts, &self.saved_hosts), (&self.resolver, &self.saved_resolver)]
    }

    /// Saves each edit for the next boot, on a thread that may wait on the disk.
    pub fn save_edits(self: &Arc<Self>) -> io::Result<()> {
        let edits = Inotify::init(InitFlags::IN_CLOEXEC)?;
        // The agent never closes its own descriptors, so its writes cause no event.
        let watch = |(file, _)| edits.add_watch(fd_path(file).as_str(), AddWatchFlags::IN_CLOSE_WRITE);
        let watches = self.editable().into_iter().map(watch).collect::<Result<Vec<_>, _>>()?;
        let files = self.clone();
        let save = move || {
            while let Ok(events) = edits.read_events() {
                for (watch, (file, saved)) in watches.iter().zip(files.editable()) {
                    if events.iter().any(|event| event.wd == *watch) {
                        let _ = read(file)
                            .and_then(|text| overwrite(saved, &text))
                            .and_then(|()| saved.sync_data());
                    }
                }
            }
        };
        std::thread::Builder::new().spawn(save).map(drop)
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
            mount(Some(fd_path(file).as_str()), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
                .map_err(io::Error::from)
                .with_context(|| format!("mounting {target}"))?;
        }
        Ok(())
    }

    pub fn set_clock(&self, unix_nanos: u64) -> io::Result<()> {
        Ok(clock_settime(ClockId::CLOCK_REALTIME, TimeSpec::from_duration(Duration::from_nanos(unix_nanos)))?)
    }

    pub fn apply(&self, identity: &Identity) -> io::Result<()> {
        crate::ioctl::reseed(&self.random, &identity.entropy)?;
        // A resumed sandbox keeps its identity, and so any hostname that the workload has set.
        let mut applied_hostname =
            self.applied_hostname.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        if *applied_hostname == identity.hostname {
            return Ok(());
        }
        applied_hostname.clone_from(&identity.hostname);
        sethostname(&identity.hostname)?;
        overwrite(&self.hostname, &format!("{}\n", identity.hostname))?;
        overwrite(&self.machine_id, &format!("{}\n", identity.machine_id))?;
        overwrite(&self.hosts, &with_hostname(&read(&self.hosts)?, &identity.hostname))
    }
}

fn fd_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

fn read(file: &File) -> io::Result<String> {
    let mut contents = vec![0; file.metadata()?.len() as usize];
    file.read_exact_at(&mut contents, 0)?;
    Ok(String::from_utf8_lossy(&contents).into_owned())
}

fn overwrite(file: &File, text: &str) -> io::Result<()> {
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}

/// Keeps the lines that the workload added to /etc/hosts.
fn with_hostname(hosts: &str, hostname: &str) -> String {
    let own_line = format!("{HOSTNAME_PREFIX}{hostname}");
    let others = hosts.lines().filter(|line| !line.starts_with(HOSTNAME_PREFIX));
    others.chain([own_line.as_str()]).flat_map(|line| [line, "\n"]).collect()
}

#[test]
fn a_new_hostname_replaces_only_the_old_one() {
    assert_eq!(with_hostname("127.0.1.1\told\n10.0.0.1 db", "new"), "10.0.0.1 db\n127.0.1.1\tnew\n");
}
