//! Makes the guest trust the gateway's CA.
//!
//! The files are in their own overlay layer, between the image and the disk. So they are in no diff or built
//! image, and unlike a mount they can be replaced by `update-ca-certificates`.

use std::ffi::OsString;
use std::fs::{self, File, FileTimes};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};

const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Red Hat, SUSE and Alpine keep their bundles here.
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
const BUNDLE_DIRS: [&str; 4] = ["etc/ssl", "etc/pki", "etc/ca-certificates", "var/lib/ca-certificates"];
const CERTIFICATE: &str = "/usr/local/share/ca-certificates/airlock.crt";
const MAX_BUNDLE_SIZE: u64 = 2 << 20;
const MAX_SYMLINKS: usize = 40;

/// These variables redirect programs that ship their own root certificates.
pub const ENVIRONMENT: [(&str, &str); 4] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", CERTIFICATE),
];

pub struct TrustFiles {
    /// Each file comes with the offset at which the CA is written.
    files: Vec<(File, u64)>,
    installed_ca: Mutex<String>,
}

impl TrustFiles {
    /// Fills the empty directory `layer`. A path that the image has put to another use is left alone.
    pub fn create(image: &Path, layer: &Path) -> Self {
        let read = |path: &Path| {
            let file = image.join(path);
            let fits = fs::symlink_metadata(&file).is_ok_and(|m| m.is_file() && m.len() <= MAX_BUNDLE_SIZE);
            fits.then(|| fs::read(file).ok()).flatten().filter(|roots| !roots.is_empty())
        };
        let mut wanted: Vec<(PathBuf, Vec<u8>)> = [BUNDLE]
            .iter()
            .chain(&OTHER_BUNDLES)
            .filter_map(|path| resolve(image, path))
            .filter_map(|path| read(&path).map(|roots| (path, [roots, b"\n".into()].concat())))
            .collect();
        let roots = wanted.first().map_or_else(public_roots, |(_, roots)| roots.clone());
        wanted.extend(resolve(image, BUNDLE).map(|path| (path, roots)));
        wanted.extend(resolve(image, CERTIFICATE).map(|path| (path, Vec::new())));
        // If symlinks make two of these paths one file, the second fails and is skipped.
        let files =
            wanted.iter().filter_map(|(path, start)| shadow(image, layer, path, start).ok()).collect();
        Self { files, installed_ca: Mutex::default() }
    }

    pub fn installed_ca(&self) -> String {
        self.installed_ca.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn install_ca(&self, pem: &str) -> io::Result<()> {
        let mut installed_ca = self.installed_ca.lock().unwrap_or_else(PoisonError::into_inner);
        if *installed_ca != pem {
            for (file, start) in &self.files {
                file.write_all_at(pem.as_bytes(), *start)?;
                file.set_len(start + pem.len() as u64)?;
            }
            *installed_ca = pem.into();
        }
        Ok(())
    }
}

/// Returns whether this is the CA's file, or a symlink that `update-ca-certificates` made for it.
/// `path` is relative to the guest's root, and `full_path` opens the same file.
pub fn is_ca_file(path: &Path, full_path: &Path) -> bool {
    let is_ours = |to: PathBuf| to == Path::new(CERTIFICATE) || to.to_string_lossy().ends_with("airlock.pem");
    path == Path::new(&CERTIFICATE[1..])
        || path.starts_with("etc/ssl") && fs::read_link(full_path).is_ok_and(is_ours)
}

/// If the file is a bundle that has been rewritten with the CA in it, returns its other roots.
pub fn without_ca(path: &Path, full_path: &Path, file: &fs::Metadata, pem: &str) -> Option<String> {
    let may_be_bundle = BUNDLE_DIRS.iter().any(|dir| path.starts_with(dir)) && file.is_file();
    let roots =
        (may_be_bundle && file.len() <= 2 * MAX_BUNDLE_SIZE).then(|| fs::read_to_string(full_path))?.ok()?;
    (!pem.is_empty() && roots.contains(pem)).then(|| roots.replace(pem, ""))
}

/// Follows the image's links as the guest will. The result is relative, and need not exist.
fn resolve(image: &Path, path: &str) -> Option<PathBuf> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut resolved = PathBuf::new();
    let mut remaining = reversed(Path::new(path));
    let mut links = 0;
    while let Some(name) = remaining.pop() {
        match name.to_str() {
            Some("/") => resolved.clear(),
            Some(".") => {}
            Some("..") => drop(resolved.pop()),
            _ => match fs::read_link(image.join(&resolved).join(&name)) {
                Ok(_) if links == MAX_SYMLINKS => return None,
                Ok(target) => {
                    links += 1;
                    remaining.extend(reversed(&target));
                }
                Err(_) => resolved.push(name),
            },
        }
    }
    Some(resolved)
}

/// Creates a file in the layer. Its parents hide the image's, so they copy their owners and modes.
fn shadow(image: &Path, layer: &Path, path: &Path, start: &[u8]) -> io::Result<(File, u64)> {
    match fs::symlink_metadata(image.join(path)) {
        Ok(old) if !old.is_file() => return Err(io::ErrorKind::IsADirectory.into()),
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    fs::create_dir_all(layer.join(path).with_file_name(""))?;
    let mut file = File::create_new(layer.join(path))?;
    file.write_all(start)?;
    for part in path.ancestors() {
        if let Ok(original) = fs::metadata(image.join(part)) {
            let copy = layer.join(part);
            chown(&copy, Some(original.uid()), Some(original.gid()))?;
            fs::set_permissions(&copy, original.permissions())?;
            File::open(&copy)?.set_times(FileTimes::new().set_modified(original.modified()?))?;
        }
    }
    Ok((file, start.len() as u64))
}

/// An image with no roots gets Mozilla's, since [`ENVIRONMENT`] hides those that a program ships.
fn public_roots() -> Vec<u8> {
    let mut pem = Vec::new();
    for root in webpki_root_certs::TLS_SERVER_ROOT_CERTS {
        pem.extend(b"-----BEGIN CERTIFICATE-----\n");
        for line in root.chunks(48) {
            pem.extend(BASE64_STANDARD.encode(line).bytes().chain([b'\n']));
        }
        pem.extend(b"-----END CERTIFICATE-----\n");
    }
    pem
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn with_ca_installed(prepare: impl FnOnce(&Path)) -> impl Fn(&str) -> Option<String> {
        let image = tempfile::tempdir().unwrap();
        let layer = tempfile::tempdir().unwrap();
        prepare(image.path());
        let files = TrustFiles::create(image.path(), layer.path());
        files.install_ca("an older, longer one").unwrap();
        files.install_ca("ours").unwrap();
        move |path| fs::read_to_string(layer.path().join(path.trim_start_matches('/'))).ok()
    }

    #[test]
    fn a_bundle_behind_links_is_shadowed_where_it_really_is() {
        let read = with_ca_installed(|image| {
            fs::create_dir_all(image.join("etc/pki/tls/certs")).unwrap();
            fs::create_dir(image.join("etc/ssl")).unwrap();
            fs::write(image.join("etc/pki/all.pem"), "theirs").unwrap();
            symlink("/etc/pki/all.pem", image.join("etc/pki/tls/certs/ca-bundle.crt")).unwrap();
            symlink("../pki/tls/certs", image.join("etc/ssl/certs")).unwrap();
        });
        assert_eq!(read("etc/pki/all.pem").unwrap(), "theirs\nours");
        assert_eq!(read("etc/pki/tls/certs/ca-certificates.crt").unwrap(), "theirs\nours");
        assert_eq!((read(BUNDLE), read(CERTIFICATE)), (None, Some("ours".into())));
    }

    #[test]
    fn an_image_with_no_roots_gets_the_public_ones_and_keeps_its_files() {
        let read = with_ca_installed(|image| fs::write(image.join("usr"), "").unwrap());
        let bundle = read(BUNDLE).unwrap();
        assert!(bundle.matches("BEGIN CERTIFICATE").count() > 50 && bundle.ends_with("-----\nours"));
        assert_eq!(read(CERTIFICATE), None);
    }
}
