//! Makes the guest trust the gateway's CA.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use airlock_protocol::CA_FILE;
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::underlay::{AddedFile, Underlay, read_in};

pub const BUNDLE: &str = "/etc/ssl/certs/ca-certificates.crt";
/// Red Hat, SUSE and Alpine keep their bundles here.
const OTHER_BUNDLES: [&str; 3] =
    ["/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"];
const BUNDLE_DIRS: [&str; 4] = ["etc/ssl", "etc/pki", "etc/ca-certificates", "var/lib/ca-certificates"];
const MAX_BUNDLE_SIZE: u64 = 4 << 20;
/// This holds copies of the user's own roots, with the CA added.
const MERGED_DIR: &str = "/dev/.airlock/roots";

/// These variables redirect programs that ship their own root certificates.
pub const ENVIRONMENT: [(&str, &str); 5] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", CA_FILE),
    ("DENO_CERT", CA_FILE),
];
/// These name files of roots too, for programs that otherwise read the bundle or a variable above.
pub const OTHER_VARIABLES: [&str; 5] =
    ["AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"];

pub struct TrustFiles {
    files: Vec<AddedFile>,
    installed_ca: Mutex<String>,
}

impl TrustFiles {
    pub fn create(underlay: &Underlay) -> Self {
        let mut wanted: Vec<(&str, Vec<u8>)> =
            bundles().filter_map(|path| Some((path, underlay.original(path)?))).collect();
        let roots = wanted.first().map_or_else(public_roots, |(_, roots)| roots.clone());
        wanted.extend([(BUNDLE, roots), (CA_FILE, Vec::new())]);
        let files = wanted.iter().filter_map(|(path, start)| underlay.add_file(path, 0o644, start)).collect();
        Self { files, installed_ca: Mutex::default() }
    }

    pub fn installed_ca(&self) -> String {
        self.installed_ca.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn install_ca(&self, pem: &str) -> io::Result<()> {
        let mut installed_ca = self.installed_ca.lock().unwrap_or_else(PoisonError::into_inner);
        if *installed_ca != pem {
            self.files.iter().try_for_each(|file| file.set_tail(pem))?;
            *installed_ca = pem.into();
        }
        Ok(())
    }
}

pub fn bundles() -> impl Iterator<Item = &'static str> {
    [BUNDLE].into_iter().chain(OTHER_BUNDLES)
}

/// Returns the certificates of a file under `root`, followed by the CA. Keys and all else in the file are left out.
pub fn with_ca(root: &Path, path: &str, ca: &str) -> Option<String> {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let contents = read_in(root, path).filter(|_| path.starts_with('/'))?;
    let text = String::from_utf8_lossy(&contents);
    let bodies = text.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    let roots: String = bodies.flat_map(|body| [BEGIN, body, END, "\n"]).collect();
    (!roots.is_empty()).then(|| roots + ca)
}

/// If a variable names the user's own roots, returns the path of a copy that has the CA too. It reads the disk.
pub fn redirect(name: &str, path: &str) -> Option<String> {
    static WRITING: Mutex<()> = Mutex::new(());
    let names_roots = ENVIRONMENT.iter().any(|(known, _)| name == *known) || OTHER_VARIABLES.contains(&name);
    if !names_roots || [BUNDLE, CA_FILE].contains(&path) {
        return None;
    }
    let ca = fs::read_to_string(CA_FILE).ok()?;
    let merged = with_ca(Path::new("/"), path, &ca).filter(|merged| merged.matches(&ca).count() == 1)?;
    let mut hasher = DefaultHasher::new();
    merged.hash(&mut hasher);
    let copy = format!("{MERGED_DIR}/{:016x}.pem", hasher.finish());
    let _writing = WRITING.lock();
    if !Path::new(&copy).exists() {
        fs::create_dir_all(MERGED_DIR).and_then(|()| fs::write(&copy, merged)).ok()?;
    }
    Some(copy)
}

/// Returns whether this is the CA's file, or a symlink that `update-ca-certificates` made for it.
/// `path` is relative to the guest's root, and `full_path` opens the same file.
pub fn is_ca_file(path: &Path, full_path: &Path) -> bool {
    let is_ours = |to: PathBuf| to == Path::new(CA_FILE) || to.to_string_lossy().ends_with("airlock.pem");
    path == Path::new(&CA_FILE[1..])
        || path.starts_with("etc/ssl") && fs::read_link(full_path).is_ok_and(is_ours)
}

/// If the file is a bundle that has been rewritten with the CA in it, returns its other roots.
pub fn without_ca(path: &Path, full_path: &Path, file: &fs::Metadata, pem: &str) -> Option<String> {
    let may_be_bundle = BUNDLE_DIRS.iter().any(|dir| path.starts_with(dir)) && file.is_file();
    let roots =
        (may_be_bundle && file.len() <= MAX_BUNDLE_SIZE).then(|| fs::read_to_string(full_path))?.ok()?;
    (!pem.is_empty() && roots.contains(pem)).then(|| roots.replace(pem, ""))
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
        let files = TrustFiles::create(&Underlay { image: image.path(), layer: layer.path() });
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
        assert_eq!((read(BUNDLE), read(CA_FILE)), (None, Some("ours".into())));
    }

    #[test]
    fn only_certificates_are_copied_from_a_file_of_roots() {
        let root = tempfile::tempdir().unwrap();
        let certificate = "-----BEGIN CERTIFICATE-----\r\nAAAA\r\n-----END CERTIFICATE-----";
        let key = "-----BEGIN PRIVATE KEY-----\nBBBB\n-----END PRIVATE KEY-----";
        fs::write(root.path().join("both"), format!("\u{feff}{key}\n{certificate}")).unwrap();
        fs::write(root.path().join("key"), key).unwrap();
        assert_eq!(with_ca(root.path(), "/both", "ours"), Some(format!("{certificate}\nours")));
        assert_eq!(with_ca(root.path(), "/key", "ours"), None);
    }

    #[test]
    fn an_image_with_no_roots_gets_the_public_ones_and_keeps_its_files() {
        let read = with_ca_installed(|image| fs::write(image.join("usr"), "").unwrap());
        let bundle = read(BUNDLE).unwrap();
        assert!(bundle.matches("BEGIN CERTIFICATE").count() > 50 && bundle.ends_with("-----\nours"));
        assert_eq!(read(CA_FILE), None);
    }
}
