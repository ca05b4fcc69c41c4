//! Logins, retries, redirects and the cache.

use std::fs;

use airlock_tests::eventually;
use airlock_tests::images::{Layer, Registry};
use serde_json::{Value, json};

use super::fixture::{Fixture, PULLED, auth, basic, requests_to, text};
use crate::templates::build_image;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_login_is_the_one_that_docker_would_use),
        test!(a_busy_registry_or_token_server_is_waited_for).slow(),
        test!(no_credential_follows_a_redirect_or_goes_in_clear),
        test!(a_cached_image_needs_no_registry).slow(),
    ]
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

    // A stranger's ration doesn't hold back a user who has a login.
    it.set_docker_config(json!({"auths": {&registry.address: auth("user")}}));
    registry.script(json!({"replies": [busy("/manifests/", 429, "21600")]}));
    it.pull(&it.image("v1")).ok();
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

    // The registry goes down, and another starts at a new address.
    it.registry = Registry::scripted(&it.layout);
    // The supervisor's environment names the old one's CA, which went with it.
    it.home.airlock("shutdown").ok();
    let built = it.build(&tag).fails(0, "using the cached image").text();
    assert_eq!(serde_json::from_str::<Value>(&built).unwrap()["image"], image);

    // To know an image's digests is not enough to get the root that was built from another cache.
    it.clear_cache();
    it.registry.script(json!({"replies": [{"to": it.layer["digest"], "status": 403}]}));
    it.build(&format!("{}@{}", it.image("v1"), text(&it.index["digest"]))).fails(125, "refused access");
}
