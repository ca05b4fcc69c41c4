//! The operator's mirrors and shared logins.

use airlock_tests::images::Registry;
use serde_json::json;

use super::fixture::{Fixture, KeyBuilds, PULLED, auth, basic, requests_to, text};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(mirrors_are_tried_in_order_with_their_own_logins),
        test!(a_key_pulls_through_mirrors_and_with_only_the_shared_logins),
    ]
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
    build().fails(125, &format!("the mirror {second_address}/team/cache has no such image"));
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
    let key = KeyBuilds::serve(&it, "127.0.0.1:0");
    let fails = |plan, why: &str| key.fails(plan, why);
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
