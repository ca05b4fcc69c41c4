//! A little of S3 and STS, which checks each request's SigV4 signature. It shares no code with the gateway's signer.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Request, Response};
use sha2::{Digest, Sha256};

pub const HOST: &str = "aws.api.test";
/// Each is a key's id, its secret and its session token, as `secret set --for aws` takes them.
pub const TEMPORARY: [&str; 3] = ["ASIATEMPORARY", "s3cr3t/Qm4+vX81kLp0", "s3ss10n/Zt7+hW52nRc9=="];
pub const LASTING: [&str; 3] = ["AKIALASTING", "an0ther/Jd6+uY30sGe7", ""];

pub(super) async fn reply(folder: &Path, request: Request<Incoming>) -> Response<Vec<u8>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let key_id = match verify(&head, &body) {
        Ok(key_id) => key_id,
        // S3 quotes the token too.
        Err(code) => {
            let token = header(&head, "x-amz-security-token");
            let text = format!("<Error><Code>{code}</Code><Message>token {token}</Message></Error>");
            return Response::builder().status(403).body(text.into()).unwrap();
        }
    };
    let object = folder.join(hash(head.uri.path()));
    Response::new(match head.method.as_str() {
        "PUT" => {
            let is_chunked = header(&head, "content-encoding").contains("aws-chunked");
            fs::write(object, if is_chunked { unchunked(&body) } else { body.into() }).unwrap();
            Vec::new()
        }
        "GET" if object.exists() => fs::read(object).unwrap(),
        _ => format!("<Response><GetCallerIdentityResult><UserId>{key_id}</UserId></GetCallerIdentityResult></Response>").into(),
    })
}

/// Returns the key's id, or an error's code.
fn verify(head: &Parts, body: &Bytes) -> Result<&'static str, &'static str> {
    let authorization = header(head, "authorization");
    let field = |name: &str| {
        authorization.split([' ', ',']).find_map(|word| word.strip_prefix(name)).ok_or("AccessDenied")
    };
    let (claimed_id, scope) = field("Credential=")?.split_once('/').unwrap();
    let [key_id, secret, token] =
        [TEMPORARY, LASTING].into_iter().find(|[id, ..]| *id == claimed_id).ok_or("InvalidAccessKeyId")?;
    if header(head, "x-amz-security-token") != token {
        return Err("InvalidToken");
    }
    let signed = field("SignedHeaders=")?;
    let names: BTreeSet<_> = signed.split(';').collect();
    let required = head.headers.keys().map(|name| name.as_str()).filter(|name| name.starts_with("x-amz-"));
    if !required.chain(["host"]).all(|name| names.contains(name)) {
        return Err("AccessDenied");
    }
    let payload = match header(head, "x-amz-content-sha256") {
        declared if declared.contains("UNSIGNED-PAYLOAD") => declared,
        _ => hash(body),
    };
    // Every service but S3 encodes the path a second time.
    let path = head.uri.path();
    let path = if scope.contains("/s3/") { path.into() } else { path.replace('%', "%25") };
    let pairs = head.uri.query().unwrap_or_default().split('&').filter(|pair| !pair.is_empty());
    let pairs: BTreeSet<_> = pairs.map(|pair| pair.split_once('=').unwrap_or((pair, ""))).collect();
    let query = pairs.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join("&");
    let line = |name: &&str| {
        format!("{name}:{}\n", header(head, name).split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let headers: String = names.iter().map(line).collect();
    let canonical = [head.method.as_str(), &path, &query, &headers, signed, &payload].join("\n");
    let to_sign = ["AWS4-HMAC-SHA256", &header(head, "x-amz-date"), scope, &hash(canonical)].join("\n");
    let signature =
        scope.split('/').chain([to_sign.as_str()]).fold(format!("AWS4{secret}").into_bytes(), hmac);
    if hex::encode(signature) == field("Signature=")? { Ok(key_id) } else { Err("SignatureDoesNotMatch") }
}

fn header(head: &Parts, name: &str) -> String {
    match head.uri.authority().filter(|_| name == "host") {
        Some(authority) => authority.to_string(),
        None => head.headers.get(name).map_or("", |value| value.to_str().unwrap()).into(),
    }
}

fn hash(data: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(data))
}

/// The key must fit in one block.
fn hmac(mut key: Vec<u8>, text: &str) -> Vec<u8> {
    key.resize(64, 0);
    let padded = |pad: u8| key.iter().map(|byte| byte ^ pad).collect::<Vec<_>>();
    let inner = Sha256::digest([padded(0x36), text.into()].concat());
    Sha256::digest([padded(0x5c), inner.to_vec()].concat()).to_vec()
}

/// Decodes `aws-chunked`, and ignores its trailer.
fn unchunked(mut body: &[u8]) -> Vec<u8> {
    let mut data = Vec::new();
    loop {
        let end = body.iter().position(|&byte| byte == b'\r').unwrap();
        let len = usize::from_str_radix(str::from_utf8(&body[..end]).unwrap(), 16).unwrap();
        if len == 0 {
            return data;
        }
        data.extend(&body[end + 2..][..len]);
        body = &body[end + 2 + len + 2..];
    }
}
