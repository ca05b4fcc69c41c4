//! An image in a scripted registry, and the commands that pull it.

use std::fs;

use airlock_tests::images::{Layer, Layout, Registry, standalone};
use airlock_tests::{Cmd, Folder, Home, Running, eventually, noise};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::templates::build_image;

/// A build of the tag `arm` fails with this once it has pulled a manifest and a blob, and so boots no VM.
pub const PULLED: &str = "is for linux/arm64";

/// A registry whose tag `v1` is an index of one image with two layers.
pub struct Fixture {
    pub home: Home,
    pub work: Folder,
    pub layout: Layout,
    pub index: Value,
    pub layer: Value,
    pub registry: Registry,
}

impl Fixture {
    pub fn new() -> Self {
        let work = Folder::with("mkdir bin");
        let mut layout = Layout::new(work.join("layout"));
        let layers = [1, 2].map(|n| Layer::default().file(format!("{n}"), 0o644, noise(n, 9999)));
        let layers = layout.layers("gzip", &layers);
        let index = layout.index(&[layout.image("amd64", &layers, json!({}))]);
        layout.tag("v1", index.clone());
        layout.tag("arm", layout.image("arm64", &layers, json!({})));
        let registry = Registry::scripted(&layout);
        Self { home: Home::fresh(), work, layout, index, layer: layers[0].0.clone(), registry }
    }

    pub fn image(&self, tag: &str) -> String {
        format!("{}/app:{tag}", self.registry.address)
    }

    pub fn set_docker_config(&self, config: Value) {
        fs::write(self.work.join("config.json"), config.to_string()).unwrap();
    }

    /// Gives a command the Docker config, and the registry as its proxy to every host but this one.
    pub fn with_env(&self, cmd: Cmd) -> Cmd {
        let path = format!("{}:{}", self.work.join("bin").display(), std::env::var("PATH").unwrap());
        let proxy = format!("http://{}", self.registry.address);
        cmd.env("DOCKER_CONFIG", self.work.join(""))
            .env("PATH", path)
            .env("HTTPS_PROXY", proxy)
            .env("NO_PROXY", "127.0.0.1,localhost")
            .env("SSL_CERT_FILE", self.registry.folder.join("ca.pem"))
    }

    /// Pulls with no VM, and no cache.
    pub fn pull(&self, reference: &str) -> Cmd {
        self.with_env(standalone(&self.home, &self.work.join("out")).arg("--image").arg(reference))
    }

    pub fn build(&self, reference: &str) -> Cmd {
        self.with_env(build_image(&self.home, "app", reference))
    }

    pub fn clear_cache(&self) {
        fs::remove_dir_all(self.home.path().join("cache")).unwrap();
    }
}

/// Builds through the E2B API.
pub struct KeyBuilds {
    key: String,
    url: String,
    _serve: Running,
}

impl KeyBuilds {
    pub fn serve(it: &Fixture, address: &str) -> Self {
        let key = it.with_env(it.home.airlock("key create")).ok();
        let mut serve = it.with_env(it.home.airlock("serve --allow-emulation --listen").arg(address)).start();
        Self { key, url: serve.line().replace("export E2B_API_URL=", ""), _serve: serve }
    }

    fn curl(&self, path: &str) -> Cmd {
        let Self { key, url, .. } = self;
        Cmd::new("curl").words(&format!("-sS --fail-with-body --noproxy * -H X-API-Key:{key} {url}{path}"))
    }

    #[track_caller]
    pub fn fails(&self, plan: Value, why: &str) {
        let job = self.curl("/v3/templates").arg("-d").arg(json!({"name": "app"}).to_string()).json();
        let path = format!("/templates/{}/builds/{}", text(&job["templateID"]), text(&job["buildID"]));
        self.curl(&format!("/v2{path}")).arg("-d").arg(plan.to_string()).ok();
        let status = || self.curl(&format!("{path}/status")).json();
        eventually("the build's end", || matches!(text(&status()["status"]), "error" | "ready"));
        let reason = status()["reason"].to_string();
        assert!(reason.contains(why), "{plan}: {reason}");
    }
}

pub fn auth(user: &str) -> Value {
    json!({"auth": BASE64_STANDARD.encode(format!("{user}:secret"))})
}

pub fn basic(user: &str) -> String {
    format!("Basic {}", text(&auth(user)["auth"]))
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Returns the requests whose URL has `part`.
pub fn requests_to(registry: &Registry, part: &str) -> Vec<Value> {
    registry.requests().into_iter().filter(|request| text(&request["url"]).contains(part)).collect()
}
