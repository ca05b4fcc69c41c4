//! A mirror on loopback that signs its own index, and is wrong in one way at a time.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use airlock_tests::{Folder, Home, on_path};

use crate::{Test, test};

/// This is `user:sesame`.
const LOGIN: &str = "Basic dXNlcjpzZXNhbWU=";

/// This script signs an archive that has a kernel's packages, whose file is not a real one.
const MIRROR: &str = r#"
    set -e
    export GNUPGHOME=$(mktemp -d)
    trap 'gpgconf --kill gpg-agent; rm -rf $GNUPGHOME' EXIT
    gpg -q --batch --passphrase '' --quick-generate-key mirror@example.com ed25519 sign never
    gpg --export >keyring.gpg
    gpg --export --armor | sed 's/$/\r/' >keyring.asc
    mkdir -p pool dists/trixie/main/binary-amd64
    echo package >pool/a.deb
    package() {
        printf 'Package: %s\nVersion: 1\nArchitecture: amd64\n%bFilename: pool/a.deb\nSize: 8\nSHA256: %.64s\n\n' \
            "$1" "$2" "$(sha256sum pool/a.deb)"
    }
    index=main/binary-amd64/Packages.gz
    {
        package apt 'Essential: yes\nPriority: required\n'
        package linux-image-cloud-amd64 'Depends: linux-image-1-cloud-amd64\n'
        package linux-image-1-cloud-amd64 ''
    } | gzip >dists/trixie/$index
    cd dists/trixie
    sign() {
        printf 'Codename: trixie\nValid-Until: %s\nSHA256:\n %.64s %s %s\n' \
            "$(date -Rud "$1")" "$(sha256sum $index)" "$(stat -c %s $index)" $index | gpg -q --clearsign
    }
    sign tomorrow >InRelease
    sign yesterday >stale"#;

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_bad_signature_a_stale_index_and_a_wrong_hash_are_named)
            .skip_if(on_path("gpg").is_none(), "needs gpg"),
    ]
}

/// Serves `root` to those who log in, as a proxy for `mirror.test`.
fn serve(root: PathBuf) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let head: Vec<String> = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            let path = head[0].split(' ').nth(1).unwrap().strip_prefix("http://mirror.test/debian/").unwrap();
            let (status, body) = match fs::read(root.join(path)) {
                _ if !head.iter().any(|line| line.ends_with(LOGIN)) => (401, Vec::new()),
                Ok(body) => (200, body),
                Err(_) => (404, Vec::new()),
            };
            write!(
                client,
                "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                body.len()
            )
            .unwrap();
            let _ = client.write_all(&body);
        }
    });
    address
}

fn a_bad_signature_a_stale_index_and_a_wrong_hash_are_named() {
    let mirror = Folder::with(MIRROR);
    let proxy = format!("http://{}", serve(mirror.join("")));
    let home = Home::empty();
    let refuses = |text: &str| {
        let create = home.airlock("create").env("http_proxy", &proxy).env("HTTP_PROXY", &proxy);
        let stderr = create.env("no_proxy", "").env("NO_PROXY", "").fails(125, text).stderr;
        assert!(!stderr.contains("sesame"), "{stderr}");
        assert_eq!(home.entries("images"), [""; 0]);
    };
    home.configure("debian.mirror = 'http://mirror.test/debian'");
    refuses("HTTP status client error (401");
    for password in ["sesame/x", "1/sesame"] {
        home.configure(&format!("debian.mirror = 'http://user:{password}@mirror.test/debian'"));
        refuses("the mirror is not a URL");
    }
    let config = "debian.mirror = 'http://user:sesame@mirror.test/debian/'";
    home.configure(config);
    refuses("bad signature: the signature over http://mirror.test/debian/dists/trixie/InRelease");

    for keyring in ["keyring.asc", "keyring.gpg"] {
        home.configure(&format!("{config}\ndebian.keyring = {:?}", mirror.join(keyring)));
        // The whole chain holds here, and only the package's contents are wrong.
        refuses("can't be made into an image");
    }
    mirror.sh("echo swapped >pool/a.deb");
    refuses("wrong hash: http://mirror.test/debian/pool/a.deb");
    mirror.sh("printf x | dd of=dists/trixie/main/binary-amd64/Packages.gz seek=20 bs=1 conv=notrunc");
    refuses("wrong hash: http://mirror.test/debian/dists/trixie/main/binary-amd64/Packages.gz");
    mirror.sh("cd dists/trixie && cp stale InRelease");
    refuses("stale index: ");
    mirror.sh("sed -i '/^Valid-Until/d' dists/trixie/InRelease");
    refuses("bad signature: ");
    mirror.sh("sed -i '1,3d; /BEGIN PGP SIGNATURE/,$d' dists/trixie/InRelease");
    refuses("bad signature: ");
}
