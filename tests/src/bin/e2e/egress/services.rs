//! Presets, keys in a query, and AWS's signatures.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use airlock_tests::network::{Log, Network, TOKEN, aws};
use airlock_tests::search::files_containing;
use airlock_tests::{Folder, Home, work_folder};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_key_goes_where_its_service_reads_it_and_git_pushes),
        test!(a_bad_value_or_service_gets_its_cause_and_mend),
        test!(boto3_uses_s3_with_only_placeholders)
            .in_lane("agents")
            .skip_if(!work_folder().join("wheels").exists(), "needs the wheels that scripts/test downloads"),
    ]
}

const CALLS: &str = r#"
TRUST=${CURL#curl}
$CURL https://anthropic.api.test:$TLS/ -H "x-api-key: $ANTHROPIC_API_KEY" --next \
  $TRUST https://anthropic-oauth.api.test:$TLS/ -H "Authorization: Bearer $CLAUDE_CODE_OAUTH_TOKEN" --next \
  $TRUST https://openai.api.test:$TLS/ https://huggingface.api.test:$TLS/{api,a/info/refs} \
    https://github.api.test:$TLS/user https://gitlab.api.test:$TLS/{api,a.git/git-upload-pack} \
    https://gemini.api.test:$TLS/{,?key=$GEMINI_API_KEY} --next \
  $TRUST https://gitlab.api.test:$TLS/ -H "PRIVATE-TOKEN: $GITLAB_TOKEN" >/dev/null
echo $ANTHROPIC_API_KEY $CLAUDE_CODE_OAUTH_TOKEN $OPENAI_API_KEY $HF_TOKEN $GH_TOKEN $GITHUB_TOKEN
"#;
const PUSH: &str = "git clone -q https://github.api.test:$TLS/private.git /clone && cd /clone &&
    git -c user.name=Guest -c user.email=guest@example.com commit -q --allow-empty -m Pushed &&
    git push -q origin HEAD:refs/heads/work";
const SIGNED: &str =
    r#"$CURL --aws-sigv4 aws:amz:eu-west-1:sts -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY""#;

fn each_key_goes_where_its_service_reads_it_and_git_pushes() {
    let net = Network::start();
    net.web.folder.sh("git init -q --bare private.git");
    let services =
        ["anthropic", "anthropic-oauth", "openai", "huggingface", "github", "gitlab", "gemini", "aws"];
    let mut flags = String::from("--secret MAPS");
    for (number, service) in services.into_iter().enumerate() {
        let value = if service == "aws" { aws::TEMPORARY.join(":") } else { TOKEN.into() };
        net.secret(&format!("K{number}"), &format!("--for {service} --host {service}.api.test:$TLS"), &value);
        flags += &format!(" --secret K{number}");
    }
    net.secret("MAPS", "--host api.test:$TLS --query key", TOKEN);
    let sandbox = net.sandbox(&flags);

    let placeholders = [0, 1, 2, 3, 4, 4].map(|number| format!("airlock-secret-K{number}"));
    assert_eq!(sandbox.sh(CALLS), placeholders.join(" "));
    let sent = net.web.take_seen().into_iter().map(|request| {
        let names = ["authorization", "x-api-key", "x-goog-api-key", "private-token"];
        let headers =
            names.map(|name| (name, request.header(name))).into_iter().filter(|(_, value)| !value.is_empty());
        headers.map(|(name, value)| format!("{name}: {value}")).chain([request.query]).collect::<String>()
    });
    let bearer = format!("authorization: Bearer {TOKEN}");
    let basic =
        |user: &str| format!("authorization: Basic {}", BASE64_STANDARD.encode(format!("{user}:{TOKEN}")));
    let in_query = "key=tok%2F5e%2Bc7%22e7%3DZq9xKw2Lm8Vb4Nd";
    let wanted: [&str; 11] = [
        &format!("x-api-key: {TOKEN}"),
        &bearer,
        &bearer,
        &bearer,
        &basic("hf_user"),
        &bearer,
        &bearer,
        &basic("oauth2"),
        &format!("x-goog-api-key: {TOKEN}"),
        in_query,
        &format!("private-token: {TOKEN}"),
    ];
    assert_eq!(sent.collect::<Vec<_>>(), wanted);

    let echoed = sandbox.sh(r#"$CURL "https://api.test:$TLS/query?q=1&key=mine""#);
    assert_eq!(echoed, "key=airlock-secret-MAPS&q=1");
    assert_eq!(net.web.take_seen()[0].query, format!("{in_query}&q=1"));

    sandbox.sh(PUSH);
    assert_eq!(net.web.folder.sh("git -C private.git log --format=%s work"), "Pushed");

    let signed = |flags: &str| sandbox.sh(&format!("{SIGNED} {flags} https://{}:$TLS/?b=1", aws::HOST));
    assert!(signed("-d Action=GetCallerIdentity").contains("<UserId>ASIATEMPORARY<"));
    let refusal = signed(&format!("-d x -H 'x-amz-content-sha256: {}'", "0".repeat(64)));
    assert!(
        refusal.contains("SignatureDoesNotMatch") && refusal.contains("token airlock-secret-K7<"),
        "{refusal}"
    );
    let refusal = signed("-d x -H 'x-amz-content-sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD'");
    assert!(refusal.starts_with("airlock: a body whose chunks are signed"), "{refusal}");
    let log = sandbox.airlock("egress log --json").ok();
    assert!(!log.contains("Zq9x") && !log.contains("placeholder"), "{log}");

    let stray = "curl -sk -H \"X-Key: Token $MAPS\" https://api.test:$TLS/stray";
    let advice = "in the header x-key, which no secret sets; only if the service documents that place, set MAPS again with --header 'x-key: Token {}'";
    sandbox.sh(stray);
    assert!(Log(&sandbox).find(json!({"path": "/stray"}))["reason"].as_str().unwrap().ends_with(advice));
    net.home.airlock("run --secret MAPS -- sh -c").arg(net.fill(stray)).fails(0, advice);
}

fn a_bad_value_or_service_gets_its_cause_and_mend() {
    let home = Home::fresh();
    home.airlock("ls").env("LATIN", OsStr::from_bytes(b"hush\xe9")).ok();
    let set = |flags: &str, value: &[u8]| home.airlock(&format!("secret set KEY {flags}")).input(value);
    let folder = Folder::with(r"printf '\377\376h\0' >wide");
    for (flags, value, message) in [
        ("--for openai", &b"hush\xe9"[..], "not UTF-8, at byte 5; save it as UTF-8"),
        ("--for openai --from-env LATIN", b"", "not UTF-8, at byte 5; save it as UTF-8"),
        ("--for openai --from-file wide", b"", "UTF-16, not UTF-8; save it as UTF-8"),
        ("--for openai", "hush\u{200b}\n".as_bytes(), "a zero-width space (U+200B) at character 5; remove"),
        ("--for aws", b"hush", "give KEY_ID:SECRET_KEY"),
        ("--for claude", b"hush", "choose from anthropic, "),
        ("--host a.test --query key=hush", b"hush", "only the query parameter's name"),
    ] {
        let refusal = folder.inside(set(flags, value)).fails(125, message);
        assert!(!refusal.stderr.contains("hush"), "{}", refusal.stderr);
    }
    set("--for openai", "\u{feff}hush\r\n".as_bytes()).ok();
    let listed = &home.airlock("secret ls --json").json()[0];
    assert_eq!([&listed["service"], &listed["hosts"]], [&json!("openai"), &json!(["api.openai.com"])]);
}

fn boto3_uses_s3_with_only_placeholders() {
    let net = Network::start();
    let [key_id, secret, token] = aws::TEMPORARY;
    let exported =
        json!({"Version": 1, "AccessKeyId": key_id, "SecretAccessKey": secret, "SessionToken": token});
    let flags = format!("--for aws --host {}:$OLD", aws::HOST);
    net.secret("CLOUD", &flags, &format!("{exported:#}"));
    let sandbox = net.sandbox("--secret CLOUD");
    net.home.airlock("cp").arg(work_folder().join("wheels")).arg(format!("{}:/", sandbox.id)).ok();
    let client = sandbox.python("", include_str!("s3_client.py")).words(&aws::LASTING[..2].join(" "));
    assert_eq!(client.within_minutes(30).ok(), "done");
    let payloads = net.web.take_headers("x-amz-content-sha256");
    for kind in ["STREAMING-UNSIGNED-PAYLOAD-TRAILER", "UNSIGNED-PAYLOAD", ""] {
        assert!(payloads.iter().any(|sent| sent == kind), "{kind:?} is not among {payloads:?}");
    }
    sandbox.airlock("pause").ok();
    net.home.airlock("shutdown").ok();
    let [marked, leaks @ ..] = files_containing(net.home.path(), [aws::LASTING[1], secret, token]);
    assert!(!marked.is_empty() && leaks.iter().all(Vec::is_empty), "{marked:?} {leaks:?}");
}
