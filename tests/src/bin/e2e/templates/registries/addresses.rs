//! Where a key's pull may go, with the supervisor in a namespace that has no route out.

use airlock_tests::network::Namespace;
use airlock_tests::{Cmd, Home, binary};
use serde_json::json;

use super::fixture::{Fixture, KeyBuilds, PULLED, requests_to};
use crate::{Test, test};

const HOSTS: &str = "127.0.0.1 loop.test\n10.9.0.1 own.test\n169.254.1.1 link.test\n10.9.0.2 private.test\n";

pub fn tests() -> Vec<Test> {
    vec![test!(a_keys_pull_is_checked_by_the_address_that_is_dialled).needs_root().short()]
}

fn a_keys_pull_is_checked_by_the_address_that_is_dialled() {
    // The first home builds the base image, which needs the way out.
    drop(Home::fresh());
    let namespace = Namespace::sealed();
    namespace.ip("address add 10.9.0.1/32 dev lo");
    namespace.enter(|| {
        let it = Fixture::new();
        let registry = &it.registry;
        let port = registry.address.rsplit(':').next().unwrap();
        std::fs::write(it.work.join("hosts"), HOSTS).unwrap();
        let start =
            Cmd::new("unshare").words("--mount sh -c").arg(r#"mount --bind "$0" /etc/hosts && "$1" restart"#);
        let start = it.with_env(start.arg(it.work.join("hosts")).arg(binary()));
        start.env("AIRLOCK_HOME", it.home.path()).env("NO_PROXY", ".test,127.0.0.1").ok();
        let plain = format!("[registry]\nplain_http = ['loop.test:{port}']");
        it.home.configure(&plain);
        let key = KeyBuilds::serve(&it, "0.0.0.0:0");
        let pull = |host: &str, why: &str| key.fails(json!({"fromImage": format!("{host}/app:arm")}), why);
        let doctor = || it.home.airlock("doctor").run().text();

        pull(&format!("loop.test:{port}"), &format!("can add loop.test:{port} to registry.open_to_keys"));
        for host in ["own.test", "10.9.0.1"] {
            pull(host, "leads to this host");
        }
        pull("link.test", "leads to a link-local or metadata address");
        assert!(registry.requests().is_empty());
        pull("private.test", "can't be reached");
        assert!(doctor().contains("set block_private = true under [registry]"));

        it.home.configure(&format!("{plain}\nblock_private = true\nopen_to_keys = ['loop.test:{port}']"));
        pull("private.test", "leads to a private address");
        pull(&format!("loop.test:{port}"), PULLED);
        assert!(doctor().contains("keys can pull only from public addresses"));

        // A registry that is open can't open another port, by a redirect or as its token server.
        registry.script(json!({"challenge": r#"Bearer realm="http://loop.test:1/token""#}));
        pull(&format!("loop.test:{port}"), "the token server of the registry leads to this host");
        let location = json!({"Location": "http://link.test/"});
        registry.script(json!({"replies": [{"to": "/v2/", "status": 307, "headers": location}]}));
        pull(&format!("loop.test:{port}"), "leads to a link-local");

        // The operator's own pulls are not checked.
        it.home.configure(&format!("{plain}\nblock_private = true"));
        registry.script(json!({}));
        it.build(&format!("loop.test:{port}/app:arm")).fails(125, PULLED);
        assert!(!requests_to(registry, "/blobs/").is_empty());
    });
}
