//! OCI images that tests write by hand, and registries on loopback that serve them.

mod boot_files;
mod layer;
mod registry;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;

pub use boot_files::{KERNEL_FILE, ROOT_FILE, agent_in, base_image, create_disk, initramfs, standalone};
pub use layer::{Layer, busybox};
pub use registry::{LOGIN, Registry};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::Cmd;

const MEDIA: &str = "application/vnd.oci.image";

/// An OCI layout, which every user may read.
pub struct Layout {
    pub path: PathBuf,
    tagged: Vec<Value>,
}

/// A layer's descriptor, and the digest of its tar stream.
#[derive(Clone)]
pub struct StoredLayer(pub Value, String);

fn digest(mut stream: impl Read) -> String {
    let mut hash = Sha256::new();
    let mut buffer = vec![0; 1 << 20];
    while let count @ 1.. = stream.read(&mut buffer).unwrap() {
        hash.update(&buffer[..count]);
    }
    format!("sha256:{}", hex::encode(hash.finalize()))
}

impl Layout {
    pub fn new(path: PathBuf) -> Self {
        fs::create_dir_all(path.join("blobs/sha256")).unwrap();
        fs::write(path.join("oci-layout"), r#"{"imageLayoutVersion": "1.0.0"}"#).unwrap();
        Self { path, tagged: Vec::new() }
    }

    pub fn reference(&self, tag: &str) -> String {
        format!("oci:{}:{tag}", self.path.display())
    }

    pub fn blob(&self, descriptor: &Value) -> PathBuf {
        self.path.join("blobs").join(descriptor["digest"].as_str().unwrap().replace(':', "/"))
    }

    fn store(&self, kind: &str, write: impl FnOnce(File)) -> Value {
        let draft = self.path.join("draft");
        write(File::create(&draft).unwrap());
        let digest = digest(File::open(&draft).unwrap());
        let size = draft.metadata().unwrap().len();
        let descriptor = json!({"mediaType": format!("{MEDIA}.{kind}"), "digest": digest, "size": size});
        fs::rename(draft, self.blob(&descriptor)).unwrap();
        descriptor
    }

    fn document(&self, kind: &str, document: Value) -> Value {
        self.store(kind, |mut file| write!(file, "{document}").unwrap())
    }

    /// `open` gives the tar stream, and is called twice. `compression` is `gzip` or `zstd`.
    pub fn layer<R: Read>(&self, compression: &str, open: impl Fn() -> R) -> StoredLayer {
        let descriptor = self.store(&format!("layer.v1.tar+{compression}"), |file| match compression {
            "zstd" => zstd::stream::copy_encode(open(), file, 1).unwrap(),
            _ => {
                let mut gzip = flate2::write::GzEncoder::new(file, flate2::Compression::new(3));
                io::copy(&mut open(), &mut gzip).and_then(|_| gzip.finish()).map(drop).unwrap();
            }
        });
        StoredLayer(descriptor, digest(open()))
    }

    pub fn layers(&self, compression: &str, layers: &[Layer]) -> Vec<StoredLayer> {
        layers.iter().map(|layer| self.layer(compression, || layer.bytes())).collect()
    }

    /// Returns the manifest's descriptor. `settings` holds fields such as `Env` and `User`.
    pub fn image(&self, architecture: &str, layers: &[StoredLayer], settings: Value) -> Value {
        let (descriptors, diff_ids): (Vec<_>, Vec<_>) =
            layers.iter().map(|layer| (&layer.0, &layer.1)).unzip();
        let rootfs = json!({"type": "layers", "diff_ids": diff_ids});
        let config =
            json!({"os": "linux", "architecture": architecture, "config": settings, "rootfs": rootfs});
        let config = self.document("config.v1+json", config);
        let kind = format!("{MEDIA}.manifest.v1+json");
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": descriptors});
        let mut descriptor = self.document("manifest.v1+json", manifest);
        descriptor["platform"] = json!({"os": "linux", "architecture": architecture});
        descriptor
    }

    pub fn index(&self, images: &[Value]) -> Value {
        let kind = format!("{MEDIA}.index.v1+json");
        self.document("index.v1+json", json!({"schemaVersion": 2, "mediaType": kind, "manifests": images}))
    }

    /// Tags an image, and returns its reference.
    pub fn tag(&mut self, tag: &str, mut descriptor: Value) -> String {
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": tag});
        self.tagged.push(descriptor);
        let index = json!({"schemaVersion": 2, "manifests": self.tagged});
        fs::write(self.path.join("index.json"), index.to_string()).unwrap();
        Cmd::new("chmod").words("-R a+rX").arg(&self.path).ok();
        self.reference(tag)
    }

    /// Adds and tags an image of gzipped layers.
    pub fn add(&mut self, tag: &str, layers: &[Layer], settings: Value) -> String {
        self.tag(tag, self.image("amd64", &self.layers("gzip", layers), settings))
    }
}

pub fn skopeo_copy(flags: &str, from: &str, to: &str) -> Cmd {
    Cmd::new("skopeo").words("--insecure-policy copy --quiet").words(flags).arg(from).arg(to)
}
