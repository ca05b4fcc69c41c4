//! Downloads a release of Firecracker, and checks it against a pinned checksum.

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
use airlock_common::task::blocking;

pub struct Release {
    pub version: &'static str,
    sha256: &'static str,
}

/// New VMs get the first. The others are listed for the memory that they saved.
pub static RELEASES: [Release; 2] = [
    Release { version: "1.17.0", sha256: "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558" },
    Release { version: "1.16.1", sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6" },
];
pub const FOLDER_PREFIX: &str = "release-";
const RELEASES_URL: &str = "https://github.com/firecracker-microvm/firecracker/releases/download";
const MAX_ARCHIVE_BYTES: usize = 256 << 20;
const PROGRAMS: [&str; 2] = ["firecracker", "jailer"];

impl Release {
    /// Returns its binary, if this home has it.
    pub fn downloaded(&self, home: &Home) -> Option<PathBuf> {
        binary_of(home, self.sha256)
    }
}

/// An archive with that checksum is unpacked into this folder.
fn release_folder(home: &Home, sha256: &str) -> PathBuf {
    let digits = sha256.replace(|c: char| !c.is_ascii_hexdigit(), "");
    home.entry(Folder::Vmms, &format!("{FOLDER_PREFIX}{digits}"))
}

fn binary_of(home: &Home, sha256: &str) -> Option<PathBuf> {
    let folder = release_folder(home, sha256);
    folder.exists().then(|| folder.join("firecracker"))
}

/// A config's own URL may hold any pinned release, since it may be older than this program.
fn accepted_checksums(config: &Config, release: &Release) -> Vec<String> {
    match (&config.firecracker.sha256, &config.firecracker.url) {
        (Some(sha256), _) => vec![sha256.to_ascii_lowercase()],
        (None, Some(_)) => RELEASES.iter().map(|release| release.sha256.into()).collect(),
        (None, None) => vec![release.sha256.into()],
    }
}

/// Returns the binary that the config asks for, if it has been downloaded.
pub fn wanted(home: &Home, config: &Config) -> Option<PathBuf> {
    accepted_checksums(config, &RELEASES[0]).iter().find_map(|sha256| binary_of(home, sha256))
}

/// Fetches `release`, or else what the config names. Returns the binary.
pub async fn download(
    home: &Home,
    config: &Config,
    release: &Release,
    progress: &Progress,
) -> Result<PathBuf> {
    let accepted = accepted_checksums(config, release);
    let version = RELEASES.iter().find(|pinned| pinned.sha256 == accepted[0]).unwrap_or(release).version;
    let official = format!("{RELEASES_URL}/v{version}/firecracker-v{version}-x86_64.tgz");
    let url = config.firecracker.url.as_deref().unwrap_or(&official);
    progress.report(format!("downloading Firecracker from {url}"));
    let scratch = home.scratch()?;
    let archive = scratch.path().join("archive");
    let advice = "; put firecracker and jailer on PATH, or set firecracker.url in config.toml";
    fetch(url, &archive)
        .await
        .context("downloading Firecracker")
        .map_err(|error| error.with_suffix(advice))?;
    let actual = files::sha256(&archive).context("reading the download")?;
    if !accepted.contains(&actual) {
        let expected = &accepted[0];
        return Err(error!(
            Refused,
            "the download from {url} has SHA-256 {actual}, not {expected}, so it was discarded{advice}"
        ));
    }
    let folder = release_folder(home, &actual);
    blocking(move || {
        let unpacked = unpack(&archive, scratch.path()).and_then(|()| files::commit(scratch.path(), &folder));
        // Another restore may have downloaded it meanwhile.
        unpacked
            .or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })
            .context("unpacking Firecracker")?;
        Ok(folder.join("firecracker"))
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

        let refusal =
            download(&home, &config, &RELEASES[0], &Progress::silent()).await.unwrap_err().to_string();
        assert!(refusal.contains(RELEASES[0].sha256) && refusal.contains("discarded"), "{refusal}");
        assert!(home.ids(Folder::Vmms).is_empty() && home.ids(Folder::Scratch).is_empty());

        config.firecracker.sha256 = Some(hex::encode(Sha256::digest(release())));
        let unpacked = download(&home, &config, &RELEASES[0], &Progress::silent()).await.unwrap();
        assert_eq!(fs::read_to_string(&unpacked).unwrap(), "firecracker-v1.16.1-x86_64");
        assert_eq!(fs::read_dir(unpacked.parent().unwrap()).unwrap().count(), 2);
    }

    #[test]
    fn an_older_download_serves_only_a_config_that_names_its_url() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        fs::create_dir_all(release_folder(&home, RELEASES[1].sha256)).unwrap();
        let mut config = Config::default();
        assert_eq!(wanted(&home, &config), None);
        config.firecracker.url = Some("https://example.com/firecracker.tgz".into());
        assert_eq!(wanted(&home, &config), RELEASES[1].downloaded(&home));
        assert!(wanted(&home, &config).is_some());
    }
}
