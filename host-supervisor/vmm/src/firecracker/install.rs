//! Finds Firecracker: in the config, on PATH, or else by downloading the pinned release.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_common::progress::Progress;
use airlock_common::spawn::find_program;
use airlock_common::task::blocking;

use crate::confine;
use crate::finding::Finding;
use crate::hypervisor::Vmm;
use crate::version::{Backend, VmmVersion, is_before, version_of};

const VERSION: &str = "1.16.1";
const URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz";
const SHA256: &str = "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6";
const MAX_ARCHIVE_BYTES: usize = 256 << 20;
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];

fn expected_sha256(config: &Config) -> String {
    config.firecracker.sha256.as_deref().unwrap_or(SHA256).to_ascii_lowercase()
}

/// An archive with that checksum is unpacked into this folder.
fn release_folder(home: &Home, sha256: &str) -> PathBuf {
    home.entry(Folder::Vmms, &format!("release-{}", sha256.replace(|c: char| !c.is_ascii_hexdigit(), "")))
}

fn installed(home: &Home, config: &Config) -> Option<PathBuf> {
    let downloaded = || {
        Some(release_folder(home, &expected_sha256(config)).join("firecracker")).filter(|path| path.exists())
    };
    config.firecracker.binary.clone().or_else(|| find_program("firecracker")).or_else(downloaded)
}

/// Root runs every VM under the jailer, and never goes without.
fn jailer(config: &Config, binary: &Path) -> Result<Option<PathBuf>> {
    if !confine::is_root() {
        return Ok(None);
    }
    let sibling = || Some(binary.with_file_name("jailer")).filter(|path| path.exists());
    let found = config.firecracker.jailer.clone().or_else(sibling).or_else(|| find_program("jailer"));
    found.map(Some).ok_or_else(|| {
        error!(
            Refused,
            "there is no jailer beside {} or on PATH; install the one from the same release",
            binary.display()
        )
    })
}

fn supported_version(binary: &Path) -> Result<String> {
    let version = version_of(binary)?;
    if is_before(&version, VERSION) {
        let path = binary.display();
        return Err(error!(
            Refused,
            "{path} is Firecracker {version}, and vsock hangs after a restore before {VERSION}; upgrade it, or take it off PATH"
        ));
    }
    Ok(version)
}

pub async fn locate(home: &Home, config: &Config, progress: &Progress) -> Result<Vmm> {
    let found = match installed(home, config) {
        Some(binary) => binary,
        None => download(home, config, progress).await?.join("firecracker"),
    };
    let home = home.clone();
    let config = config.clone();
    blocking(move || {
        let version = supported_version(&found)?;
        let jailer = jailer(&config, &found)?;
        let keeping = format!("keeping a copy of {}", found.display());
        let version = format!("{version}+{}", &files::sha256(&found).context(&keeping)?[..12]);
        // Only the binary that made a snapshot is sure to load it, and an upgrade may replace this one.
        let cached = home.entry(Folder::Vmms, &version);
        if !cached.exists() {
            let scratch = home.scratch()?;
            fs::copy(&found, scratch.path().join("firecracker")).context(&keeping)?;
            files::commit(scratch.path(), &cached).context(&keeping)?;
        }
        Ok(Vmm::new(
            VmmVersion::new(Backend::Firecracker, version),
            cached.join("firecracker"),
            jailer,
            &config,
        ))
    })
    .await
}

/// Finds the copy of the binary with that version and hash, if it still exists.
pub fn cached_binary(home: &Home, version: &str) -> Option<PathBuf> {
    home.ids(Folder::Vmms)
        .iter()
        .find(|cached| *cached == version)
        .map(|cached| home.entry(Folder::Vmms, cached).join("firecracker"))
}

/// Lists the folders of the copies that none of `versions` needs. Downloaded releases always stay.
pub fn unused_binaries(home: &Home, versions: &[VmmVersion]) -> Vec<PathBuf> {
    let unused =
        |id: &String| !id.starts_with("release-") && !versions.iter().any(|used| used.version == *id);
    home.ids(Folder::Vmms).into_iter().filter(unused).map(|id| home.entry(Folder::Vmms, &id)).collect()
}

pub fn examine(home: &Home, config: &Config) -> Result<Finding> {
    let Some(binary) = installed(home, config) else {
        return Ok(Finding::Good(format!(
            "not installed; {VERSION} is downloaded and verified when first needed"
        )));
    };
    let found = format!("{} at {}", supported_version(&binary)?, binary.display());
    jailer(config, &binary)?;
    Ok(if binary.starts_with(release_folder(home, SHA256)) {
        Finding::Good(format!("{found}, the pinned release"))
    } else {
        Finding::Warning(format!(
            "{found} is not the pinned release that Airlock verifies; only official builds are sure to have seccomp filters"
        ))
    })
}

async fn download(home: &Home, config: &Config, progress: &Progress) -> Result<PathBuf> {
    let url = config.firecracker.url.as_deref().unwrap_or(URL);
    let expected = expected_sha256(config);
    progress.report(format!("downloading Firecracker from {url}"));
    let scratch = home.scratch()?;
    let archive = scratch.path().join("archive");
    let advice = "; put firecracker and jailer on PATH, or set firecracker.url in config.toml";
    fetch(url, &archive)
        .await
        .context("downloading Firecracker")
        .map_err(|error| error.with_suffix(advice))?;
    let actual = files::sha256(&archive).context("reading the download")?;
    if actual != expected {
        return Err(error!(
            Refused,
            "the download from {url} has SHA-256 {actual}, not {expected}, so it was discarded{advice}"
        ));
    }
    let folder = release_folder(home, &expected);
    blocking(move || {
        unpack(&archive, scratch.path())
            .and_then(|()| files::commit(scratch.path(), &folder))
            .context("unpacking Firecracker")?;
        Ok(folder)
    })
    .await
}

async fn fetch(url: &str, to: &Path) -> anyhow::Result<(), String> {
    let fetching = async {
        let timeout = Duration::from_secs(30);
        let client = reqwest::Client::builder().connect_timeout(timeout).read_timeout(timeout).build()?;
        let mut response = client.get(url).send().await?.error_for_status()?;
        let mut file = File::create(to)?;
        let mut size = 0;
        while let Some(chunk) = response.chunk().await? {
            size += chunk.len();
            anyhow::ensure!(size <= MAX_ARCHIVE_BYTES, "it is far larger than a release");
            file.write_all(&chunk)?;
        }
        Ok(())
    };
    fetching.await.map_err(|cause: anyhow::Error| format!("{cause:#}"))
}

/// Replaces the archive with the two programs in it, whose names end in `-vVERSION-x86_64`.
fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(File::open(archive)?)).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.file_name().unwrap_or_default().to_string_lossy().into_owned();
        if let Some(program) = PROGRAMS
            .iter()
            .find(|program| name.starts_with(&format!("{program}-v")) && name.ends_with("-x86_64"))
        {
            let mut file = File::create(folder.join(program))?;
            io::copy(&mut entry, &mut file)?;
            file.set_permissions(Permissions::from_mode(0o700))?;
        }
    }
    match PROGRAMS.iter().find(|program| !folder.join(program).exists()) {
        Some(missing) => Err(io::Error::other(format!("the archive has no {missing}"))),
        None => fs::remove_file(archive),
    }
}

#[cfg(test)]
mod tests {
    use std::io::BufRead;
    use std::net::TcpListener;

    use sha2::{Digest, Sha256};

    use super::*;

    fn release() -> Vec<u8> {
        let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for name in
            ["firecracker-v1.16.1-x86_64", "firecracker-v1.16.1-x86_64.debug", "jailer-v1.16.1-x86_64"]
        {
            let mut header = tar::Header::new_gnu();
            header.set_size(name.len() as u64);
            archive
                .append_data(&mut header, format!("release-v1.16.1-x86_64/{name}"), name.as_bytes())
                .unwrap();
        }
        archive.into_inner().unwrap().finish().unwrap()
    }

    fn serve_twice(body: Vec<u8>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/firecracker.tgz", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut client in listener.incoming().flatten().take(2) {
                io::BufReader::new(&client).lines().find(|line| line.as_ref().unwrap().is_empty());
                write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
                client.write_all(&body).unwrap();
            }
        });
        url
    }

    #[tokio::test]
    async fn a_download_is_kept_only_if_its_checksum_is_right() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        home.prepare().unwrap();
        let mut config = Config::default();
        config.firecracker.url = Some(serve_twice(release()));

        let refusal = download(&home, &config, &Progress::silent()).await.unwrap_err().to_string();
        assert!(refusal.contains(SHA256) && refusal.contains("discarded"), "{refusal}");
        assert!(home.ids(Folder::Vmms).is_empty() && home.ids(Folder::Scratch).is_empty());

        config.firecracker.sha256 = Some(hex::encode(Sha256::digest(release())));
        let unpacked = download(&home, &config, &Progress::silent()).await.unwrap();
        assert_eq!(fs::read_to_string(unpacked.join("firecracker")).unwrap(), "firecracker-v1.16.1-x86_64");
        assert_eq!(fs::read_dir(unpacked).unwrap().count(), 2);
    }
}
