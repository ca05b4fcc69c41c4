//! Recognises files that probably hold credentials.

use std::sync::LazyLock;

use crate::ignores::Globs;

/// These are in `.gitignore`'s syntax.
const NAMES: &str = "
    .env .env.* *.env .envrc .dev.vars .netrc _netrc .npmrc .yarnrc.yml .pypirc .git-credentials .pgpass .my.cnf
    .htpasswd .s3cfg .boto .vault-token .ssh/ .aws/ .azure/ .gnupg/ .kube/ **/.docker/config.json **/.codex/auth.json
    *.pem *.key *.p8 *.p12 *.pfx *.jks *.keystore *.ppk *.kdbx id_rsa* id_dsa* id_ecdsa* id_ed25519*
    kubeconfig *.kubeconfig *.tfstate *.tfstate.* *.tfvars .secrets secrets.json secrets.toml secrets.yaml secrets.yml
    credentials.json .credentials.json credentials.toml client_secret*.json service-account*.json service_account*.json
    !*.example !*.sample !*.template !*.dist !*.pub !example.env !sample.env";

/// Only a file up to this size is searched for a key.
pub const MAX_KEY_FILE_BYTES: u64 = 16 << 10;

pub fn has_credential_name(path: &[u8]) -> bool {
    static GLOBS: LazyLock<Globs> =
        LazyLock::new(|| Globs::new(NAMES.split_whitespace()).expect("the patterns are fixed"));
    GLOBS.covers(path, false)
}

/// Looks for the start of a PEM key, also inside a JSON string. Code that only names one has a quote there.
pub fn holds_private_key(contents: &[u8]) -> bool {
    let text = String::from_utf8_lossy(contents);
    text.split("PRIVATE KEY-----").skip(1).any(|rest| {
        let body = rest.trim_start_matches("\\n").trim_start();
        body.starts_with("Proc-Type:")
            || body.bytes().take_while(|c| c.is_ascii_alphanumeric() || b"+/".contains(c)).count() >= 40
    })
}

#[test]
fn credentials_are_told_from_their_examples() {
    for path in
        [".env", "api/.env.local", "prod.env", "a/.aws/credentials", "tls.key", "id_ed25519", ".npmrc"]
    {
        assert!(has_credential_name(path.as_bytes()), "{path}");
    }
    for path in
        [".env.example", "id_rsa.pub", "src/secrets.rs", "credentials.py", "environment.yml", "key.rs"]
    {
        assert!(!has_credential_name(path.as_bytes()), "{path}");
    }
    let key = |line_end: &str| format!("-----BEGIN EC PRIVATE KEY-----{line_end}{}", "A".repeat(64));
    assert!(["\n", "\r\n", "\\n"].iter().all(|end| holds_private_key(key(end).as_bytes())));
    assert!(!holds_private_key(b"if text.startswith('-----BEGIN PRIVATE KEY-----'):\n"));
}
