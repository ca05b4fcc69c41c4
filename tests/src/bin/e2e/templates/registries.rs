//! Logins, retries, redirects, the cache and mirrors, against registries on loopback that record each request.

use std::fs;

use airlock_tests::images::{Layer, Layout, Registry, standalone};
use airlock_tests::{Cmd, Folder, Home, eventually, noise};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::build_image;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_login_is_the_one_that_docker_would_use),
        test!(a_busy_registry_or_token_server_is_waited_for).slow(),
        test!(no_credential_follows_a_redirect_or_goes_in_clear),
        test!(a_cached_image_needs_no_registry).slow(),
        test!(mirrors_are_tried_in_order_with_their_own_logins),
        test!(a_key_pulls_through_mirrors_and_with_only_the_shared_logins),
    ]
}

/// A build of the tag `arm` fails with this once it has pulled a manifest and a blob, and so boots no VM.
const PULLED: &str = "is for linux/arm64";

/// A registry whose tag `v1` is an index of one image with two layers.
struct Fixture {
    home: Home,
    work: Folder,
    layout: Layout,
    index: Value,
    registry: Registry,
}

impl Fixture {
    fn new() -> Self {
        let work = Folder::with("mkdir bin");
        let mut layout = Layout::new(work.join("layout"));
        let layers = [1, 2].map(|n| Layer::default().file(format!("{n}"), 0o644, noise(n, 9999)));
        let layers = layout.layers("gzip", &layers);
        let index = layout.index(&[layout.image("amd64", &layers, json!({}))]);
        layout.tag("v1", index.clone());
        layout.tag("arm", layout.image("arm64", &layers, json!({})));
        let registry = Registry::scripted(&layout);
        Self { home: Home::fresh(), work, layout, index, registry }
    }

    fn image(&self, tag: &str) -> String {
        format!("{}/app:{tag}", self.registry.address)
    }

    fn set_docker_config(&self, config: Value) {
        fs::write(self.work.join("config.json"), config.to_string()).unwrap();
    }

    /// Gives a command the Docker config, and the registry as its proxy to every host but this one.
    fn with_env(&self, cmd: Cmd) -> Cmd {
        let path = format!("{}:{}", self.work.join("bin").display(), std::env::var("PATH").unwrap());
        let proxy = format!("http://{}", self.registry.address);
        cmd.env("DOCKER_CONFIG", self.work.join(""))
            .env("PATH", path)
            .env("HTTPS_PROXY", proxy)
            .env("NO_PROXY", "127.0.0.1,localhost")
            .env("SSL_CERT_FILE", self.registry.folder.join("ca.pem"))
    }

    /// Pulls with no VM, and no cache.
    fn pull(&self, reference: &str) -> Cmd {
        self.with_env(standalone(&self.home, &self.work.join("out")).arg("--image").arg(reference))
    }

    fn build(&self, reference: &str) -> Cmd {
        self.with_env(build_image(&self.home, "app", reference))
    }

    fn clear_cache(&self) {
        fs::remove_dir_all(self.home.path().join("cache")).unwrap();
    }
}

fn auth(user: &str) -> Value {
    json!({"auth": BASE64_STANDARD.encode(format!("{user}:secret"))})
}

fn basic(user: &str) -> String {
    format!("Basic {}", text(&auth(user)["auth"]))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Returns the requests whose URL has `part`.
fn requests_to(registry: &Registry, part: &str) -> Vec<Value> {
    registry.requests().into_iter().filter(|request| text(&request["url"]).contains(part)).collect()
}

fn the_login_is_the_one_that_docker_would_use() {
    let it = Fixture::new();
    let registry = &it.registry;
    // The proxy answers for Docker's own registry, and so learns its name.
    registry.script(json!({"login": basic("user")}));
    it.pull("python:v1").fails(1, "`docker login");
    let hub = text(&registry.requests()[0]["url"]).split('/').nth(2).unwrap().to_owned();
    let key = format!("https://{hub}/v1/");
    it.set_docker_config(json!({"auths": {
        format!("{key}access-token"): auth("access"), &key: auth("user"), format!("{key}refresh-token"): auth("refresh"),
    }}));
    it.pull("python:v1").ok();
    for _ in 0..4 {
        it.pull("python:arm").fails(1, PULLED);
    }

    // Each helper answers with its own name, and notes what it was asked.
    for (name, user) in [("store", "store"), ("own", "<token>")] {
        let reply = json!({"Username": user, "Secret": "secret"});
        let script = format!("#!/bin/sh\n[ $1 = get ] && cat >$0.asked && echo '{reply}'\n");
        fs::write(it.work.join(format!("bin/docker-credential-{name}")), script).unwrap();
    }
    it.work.sh("chmod +x bin/*");
    registry.script(json!({"login": basic("store")}));
    it.set_docker_config(json!({"auths": {&key: auth("stale")}, "credsStore": "store"}));
    it.pull("python:arm").fails(1, PULLED);
    assert_eq!(it.work.sh("cat bin/*store.asked"), key);
    it.set_docker_config(json!({"auths": {&key: {}}, "credsStore": "absent"}));
    it.pull("python:arm").fails(1, "docker-credential-absent");

    let address = &registry.address;
    for config in [
        json!({"credsStore": "store", "credHelpers": {address: "own"}}),
        json!({"auths": {address: {"auth": "dXNlcjo=", "identitytoken": "secret"}}}),
    ] {
        it.set_docker_config(config);
        // The first token lasts for the index, the manifest and the configuration, but not for the layers.
        registry.script(json!({"login": "secret", "token_uses": 3}));
        it.pull(&it.image("v1")).ok();
        let grants = requests_to(registry, "/token");
        let form = json!({
            "grant_type": "refresh_token", "refresh_token": "secret",
            "client_id": "airlock", "service": "test", "scope": "repository:app:pull",
        });
        assert!(grants.len() == 2 && grants.iter().all(|grant| grant["form"] == form), "{grants:?}");
    }
    registry.script(json!({"login": "another"}));
    it.pull(&it.image("v1")).fails(1, "refused access: check the image's name, and the login in");

    it.set_docker_config(json!({"auths": {address: {"registrytoken": "issued-elsewhere"}}}));
    // This registry also hides the image from a stranger, rather than challenge them.
    registry.script(json!({"replies": [{"to": "/manifests/", "times": 1, "status": 404}]}));
    it.pull(&it.image("arm")).fails(1, PULLED);
    assert!(requests_to(registry, "/token").is_empty());
}

fn a_busy_registry_or_token_server_is_waited_for() {
    let it = Fixture::new();
    let registry = &it.registry;
    let busy =
        |to, status, wait| json!({"to": to, "times": 1, "status": status, "headers": {"Retry-After": wait}});
    let replies = [busy("/manifests/", 429, "2"), busy("/token", 500, "1"), busy("/blobs/", 503, "{in_3s}")];
    registry.script(json!({"replies": replies}));
    let pulled = it.pull(&it.image("v1")).fails(0, "trying again in 2s: the registry answered 429");
    pulled.fails(0, "trying again in 1s: the token server of the registry answered 500");
    let requests = registry.requests();
    for (status, seconds) in [(429, 2.0), (500, 1.0), (503, 2.0)] {
        let at = requests.iter().position(|request| request["status"] == status).unwrap();
        let [failed, next] = [at, at + 1].map(|index| requests[index]["time"].as_f64().unwrap());
        assert!(next - failed >= seconds, "{requests:?}");
    }

    for to in ["/manifests/", "/token"] {
        registry.script(json!({"replies": [busy(to, 503, "21600")]}));
        let failed =
            it.pull(&it.image("v1")).fails(1, "due in 6h, and a pull waits 5m at most; build again after 2");
        assert!(!failed.stderr.contains("trying again") && !failed.stderr.contains("refused access"));
    }

    // The second build gets the template's name only when the first has ended, which must be with no retry.
    registry.script(json!({"replies": [busy("/manifests/", 429, "280")]}));
    let waiting = it.build(&it.image("v1")).start();
    eventually("the first request", || !registry.requests().is_empty());
    drop(waiting);
    it.build("oci:absent").fails(125, "no such file or folder");
    assert_eq!(registry.requests().len(), 1);
}

fn no_credential_follows_a_redirect_or_goes_in_clear() {
    let it = Fixture::new();
    let registry = &it.registry;
    let address = &registry.address;
    let other = Registry::scripted(&it.layout);
    let redirect = |to: &str, base: &str| json!({"to": to, "status": 307, "headers": {"Location": format!("{base}{{path}}")}});
    let has_credential =
        |request: &Value| !request["authorization"].is_null() || request["form"] != json!({});
    let all_requests = |part| [requests_to(registry, part), requests_to(&other, part)].concat();
    let same_origin = format!("https://{address}");
    let other_host = same_origin.replace("127.0.0.1", "localhost");
    let other_port = format!("http://{}", other.address);
    let plain = format!("http://{address}");

    for (base, tls) in [(&same_origin, true), (&other_host, true), (&plain, true), (&other_port, false)] {
        for login in [auth("user"), json!({"identitytoken": "secret"})] {
            it.set_docker_config(json!({"auths": {address: login}}));
            // The second hop stays on the new origin, where a careless client would put the header back.
            let mut second_hop = redirect("/moved/", "/again");
            second_hop["times"] = 1.into();
            let mut replies = vec![second_hop];
            other.script(json!({"replies": replies}));
            for to in ["/token", "/blobs/"] {
                let mut first_hop = redirect(to, &format!("{base}/moved"));
                first_hop["unless"] = "/moved/".into();
                replies.push(first_hop);
            }
            registry.script(json!({"tls": tls, "replies": replies}));
            it.pull(&it.image("arm")).fails(1, PULLED);
            assert!(has_credential(&requests_to(registry, "/token")[0]));
            let moved = all_requests("/moved/");
            let is_right = |request| has_credential(request) == (*base == same_origin);
            assert!(moved.len() == 3 && moved.iter().all(is_right), "{moved:?}");
        }
    }

    // A host that the registry leads to can ask for a token, but gets one without the login.
    it.set_docker_config(json!({"auths": {address: auth("user")}}));
    registry.script(json!({"replies": [redirect("/v2/", &other_port)]}));
    other.script(json!({}));
    it.pull(&it.image("arm")).fails(1, PULLED);
    assert!(!has_credential(&requests_to(&other, "/token")[0]));
    assert!(!registry.requests().iter().any(has_credential));

    let challenge = format!(r#"Bearer realm="{plain}/token""#);
    registry.script(json!({"tls": true, "login": basic("user"), "challenge": challenge}));
    it.pull(&it.image("arm")).fails(1, "its token server uses plain HTTP, so it got no login");
    assert!(!requests_to(registry, "/token").is_empty() && !registry.requests().iter().any(has_credential));

    registry.script(json!({"replies": [redirect("/v2/", "")]}));
    it.pull(&it.image("arm")).fails(1, "redirects more than 10 times");
}

fn a_cached_image_needs_no_registry() {
    let mut it = Fixture::new();
    let tag = it.image("v1");
    let pinned = format!("{tag}@{}", text(&it.index["digest"]));
    let served = |registry: &Registry| {
        let served = requests_to(registry, "/v2/").into_iter().filter(|request| request["status"] == 200);
        let summary = |request: Value| {
            format!("{} {}", text(&request["method"]), text(&request["url"]).split('/').nth(5).unwrap())
        };
        served.map(summary).collect::<Vec<_>>()
    };
    let image = it.build(&tag).json()["image"].clone();
    it.home.airlock("gc").ok();
    it.registry.script(json!({}));
    assert_eq!(it.build(&tag).json()["image"], image);
    assert_eq!(served(&it.registry), ["HEAD manifests"]);

    // The standalone builder has no image to reuse, so it needs every layer too.
    let cache = it.home.path().join("cache").join(&it.home.entries("cache")[0]);
    it.registry.script(json!({}));
    it.pull(&pinned).arg("--cache").arg(&cache).fails(0, "layer 2/2");
    assert_eq!(it.with_env(build_image(&it.home, "pinned", &pinned)).json()["image"], image);
    assert_eq!(it.registry.requests(), [] as [Value; 0]);

    // The release cached configurations and layers under the same names, but no manifest or tag.
    it.work.sh(&format!("cd '{}'; rm tag-* $(grep -l schemaVersion blob-*)", cache.display()));
    it.pull(&tag).arg("--cache").arg(&cache).ok();
    assert_eq!(served(&it.registry), ["GET manifests"; 2]);

    for (to, status, code, says) in [
        ("/manifests/", 429, 0, "using the cached image"),
        ("/token", 503, 0, "using the cached image"),
        ("/token", 401, 1, "refused access"),
        ("/manifests/", 403, 1, "refused access"),
        ("/manifests/", 404, 1, "no such image"),
    ] {
        it.registry
            .script(json!({"replies": [{"to": to, "status": status, "headers": {"Retry-After": "200"}}]}));
        let pulled = it.pull(&tag).arg("--cache").arg(&cache).fails(code, says);
        assert!(!pulled.stderr.contains("trying again"));
    }

    // The tag moves. A copy of the cache follows it, so that the home's still has the old image.
    it.layout.add("v1", &[Layer::default().file("new", 0o644, "new")], json!({"Env": ["MOVED=1"]}));
    it.registry.script(json!({}));
    it.work.sh(&format!("cp -r '{}' cache", cache.display()));
    it.pull(&tag).arg("--cache").arg(it.work.join("cache")).ok();
    it.work.sh("grep MOVED out/config.json");

    let build = it.build(&tag);
    drop(it.registry);
    let built = build.fails(0, "using the cached image").text();
    assert_eq!(serde_json::from_str::<Value>(&built).unwrap()["image"], image);
}

fn mirrors_are_tried_in_order_with_their_own_logins() {
    let it = Fixture::new();
    let origin = &it.registry;
    let [first, second] = [(); 2].map(|()| Registry::scripted(&it.layout));
    let [first_address, second_address] = [&first.address, &second.address];
    it.set_docker_config(json!({"auths": {"registry.test": auth("origin"), second_address: auth("mirror")}}));
    let mirrors =
        format!("mirrors.'registry.test' = ['{first_address}', 'http://{second_address}/team/cache/']");
    it.home.configure(&format!("[registry]\n{mirrors}"));
    let answering = |status: u16| json!({"replies": [{"to": "/manifests/", "status": status}]});

    first.script(json!({"login": basic("origin")}));
    second.script(json!({"login": basic("mirror")}));
    let build = || it.build("registry.test/app:arm");
    build().fails(125, PULLED).fails(125, &format!("the mirror {first_address} refused access"));
    assert!(first.requests().iter().all(|request| request["authorization"].is_null()));
    assert!(requests_to(&first, "/blobs/").is_empty() && origin.requests().is_empty());
    assert!(!requests_to(&second, "/v2/team/cache/app/manifests/arm?ns=registry.test").is_empty());

    // A mirror that serves the wrong bytes is passed over, as one that is broken is.
    it.clear_cache();
    let wrong = format!("/storage/{}", text(&it.index["digest"]));
    first.script(json!({"replies": [{"to": "/blobs/", "status": 307, "headers": {"Location": wrong}}]}));
    second.script(json!({"replies": [{"to": "/", "status": 502}]}));
    origin.script(json!({"login": basic("origin")}));
    build().fails(125, PULLED).fails(125, "trying elsewhere");
    assert!(requests_to(origin, "/manifests/").is_empty() && !requests_to(origin, "/blobs/").is_empty());

    first.script(answering(404));
    origin.script(answering(404));
    assert!(!build().fails(125, "the registry has no such image").stderr.contains("trying again"));

    origin.script(json!({}));
    second.script(answering(404));
    it.home.configure(&format!("[registry]\nmirrors_only = true\n{mirrors}"));
    build().fails(125, &format!("the mirror {second_address} has no such image"));
    it.build("python:arm").fails(125, "has no mirror, and registry.mirrors_only is set");
    first.script(json!({}));
    for name in ["docker-hub", "'*'"] {
        it.home.configure(&format!("[registry]\nmirrors_only = true\nmirrors.{name} = ['{first_address}']"));
        it.build("python:arm").fails(125, PULLED);
    }
    assert!(!requests_to(&first, "/v2/library/python/").is_empty() && origin.requests().is_empty());

    it.home.configure("[registry.mirrors]\n'registry.test' = ['ftp://mirror.test']");
    build().fails(125, "line 2: registry.mirrors.registry.test: \"ftp://mirror.test\" is not a mirror");
}

fn a_key_pulls_through_mirrors_and_with_only_the_shared_logins() {
    let it = Fixture::new();
    let origin = &it.registry;
    let mirror = Registry::scripted(&it.layout);
    let address = &mirror.address;
    let logins = json!({"a.test": auth("operator"), "b.test": auth("operator"), address: auth("mirror")});
    it.set_docker_config(json!({"auths": logins}));
    let key = it.with_env(it.home.airlock("key create")).ok();
    let mut serve = it.with_env(it.home.airlock("serve --listen 127.0.0.1:0")).start();
    let url = serve.line().replace("export E2B_API_URL=", "");
    let curl = |path: &str| {
        Cmd::new("curl").words(&format!("-sS --fail-with-body --noproxy * -H X-API-Key:{key} {url}{path}"))
    };
    let fails = |plan: Value, why: &str| {
        let job = curl("/v3/templates").arg("-d").arg(json!({"name": "app"}).to_string()).json();
        let path = format!("/templates/{}/builds/{}", text(&job["templateID"]), text(&job["buildID"]));
        curl(&format!("/v2{path}")).arg("-d").arg(plan.to_string()).ok();
        let status = || curl(&format!("{path}/status")).json();
        eventually("the build's end", || matches!(text(&status()["status"]), "error" | "ready"));
        let reason = status()["reason"].to_string();
        assert!(reason.contains(why), "{plan}: {reason}");
    };
    let from = |image: &str| json!({"fromImage": image});

    origin.script(json!({"login": basic("operator")}));
    fails(from("a.test/app:arm"), "refused access: no login was sent");
    // The operator's pull fills a cache that the key can't read.
    let pinned = format!("a.test/app@{}", text(&it.index["digest"]));
    it.pull(&pinned).arg("--cache").arg(it.home.path().join("cache").join(hex::encode("operator"))).ok();
    fails(from(&pinned), "refused access");

    let mirrors = format!("mirrors.'c.test' = ['{address}']");
    it.home.configure(&format!("[registry]\nshared_logins = ['a.test', '{address}']\n{mirrors}"));
    fails(from("a.test/app:arm"), PULLED);
    fails(from("b.test/app:arm"), "refused access: no login was sent");
    let with_login = |image: &str| json!({"fromImage": image, "fromImageRegistry": {"type": "registry", "username": "key", "password": "secret"}});
    origin.script(json!({"login": basic("key")}));
    fails(with_login("a.test/app:arm"), PULLED);

    origin.script(json!({}));
    mirror.script(json!({"login": basic("mirror")}));
    fails(with_login("c.test/app:arm"), PULLED);
    assert!(origin.requests().is_empty());
    mirror.script(json!({}));
    for name in [address.clone(), address.replace("127.0.0.1", "127.1")] {
        fails(from(&format!("{name}/app:arm")), "registries on this host can't be used");
    }
    let location = format!("http://{address}{{path}}");
    origin.script(json!({"replies": [{"to": "/v2/", "status": 307, "headers": {"Location": location}}]}));
    fails(from("b.test/app:arm"), "leads to this host");
    assert!(mirror.requests().is_empty());
}
