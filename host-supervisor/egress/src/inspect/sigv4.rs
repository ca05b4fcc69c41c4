//! Signs a request again by AWS's Signature Version 4. The guest signed it with placeholders.

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use hyper::header::{AUTHORIZATION, HOST, HeaderValue};
use hyper::http::request::Parts;

use crate::secrets::place::is_plain_word;

const PAYLOAD_HEADER: &str = "x-amz-content-sha256";
/// The signer sets these, so the guest's are dropped.
const SIGNER_HEADERS: [&str; 3] = ["authorization", "x-amz-date", "x-amz-security-token"];
/// These services sign an object's key as it is sent, and not normalised and encoded again.
const S3_SERVICES: [&str; 4] = ["s3", "s3-object-lambda", "s3-outposts", "s3express"];

/// What the guest's own signature says. Its value is not checked, since the guest's key is no secret.
pub struct Claim {
    pub key_id: String,
    region: String,
    service: String,
    signed_headers: Vec<String>,
}

/// Says how a signature covers the body.
#[derive(Debug, PartialEq)]
pub enum Payload {
    /// The request states the body's hash, or that the body is not signed. The server checks that.
    Declared(String),
    /// The body must be read and hashed first.
    Undeclared,
    /// Each chunk has a signature of its own.
    SignedChunks,
}

impl Payload {
    pub fn of(head: &Parts) -> Self {
        match head.headers.get(PAYLOAD_HEADER).and_then(|value| value.to_str().ok()) {
            Some(declared) if declared.starts_with("STREAMING-AWS4-") => Self::SignedChunks,
            Some(declared) => Self::Declared(declared.into()),
            None => Self::Undeclared,
        }
    }
}

/// Apart from S3, AWS's hosts may run anybody's code, which could return the session token in any reply.
pub fn may_echo(host: &str) -> bool {
    let is_s3 = |label: &str| label == "s3" || label.starts_with("s3-") || label.starts_with("s3express-");
    host.ends_with(".amazonaws.com") && !host.split('.').any(is_s3)
}

impl Claim {
    pub fn of(head: &Parts) -> Option<Self> {
        let fields = head.headers.get(AUTHORIZATION)?.to_str().ok()?.strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |name: &str| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
        let scope: Vec<_> = field("Credential=")?.split('/').collect();
        let [key_id, _date, region, service, "aws4_request"] = scope[..] else { return None };
        let mut signed_headers: Vec<_> =
            field("SignedHeaders=")?.split(';').map(str::to_ascii_lowercase).collect();
        signed_headers.sort();
        // The two words are copied into the new header.
        (is_plain_word(region) && is_plain_word(service)).then(|| Self {
            key_id: key_id.into(),
            region: region.into(),
            service: service.into(),
            signed_headers,
        })
    }

    /// The signature always covers the host, so that the server which gets it can't use it at another.
    pub fn sign(&self, head: &mut Parts, keys: &Credentials, payload: String, now: SystemTime) -> Option<()> {
        for name in SIGNER_HEADERS {
            head.headers.remove(name);
        }
        let target = head.uri.path_and_query()?.as_str();
        let host = match head.uri.authority() {
            Some(authority) => authority.as_str(),
            None => head.headers.get(HOST)?.to_str().ok()?,
        };
        let mut headers = vec![("host", host)];
        for (name, value) in &head.headers {
            if name != HOST
                && self.signed_headers.binary_search_by(|own| own.as_str().cmp(name.as_str())).is_ok()
            {
                headers.push((name.as_str(), str::from_utf8(value.as_bytes()).ok()?));
            }
        }
        let mut settings = SigningSettings::default();
        if S3_SERVICES.contains(&self.service.as_str()) {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let identity = keys.clone().into();
        let params = SigningParams::builder().identity(&identity).region(&self.region).name(&self.service);
        let params = params.time(now).settings(settings).build().ok()?.into();
        let url = target.starts_with('/').then(|| format!("https://{host}{target}"))?;
        let body = SignableBody::Precomputed(payload);
        let request = SignableRequest::new(head.method.as_str(), url, headers.into_iter(), body).ok()?;
        let (instructions, _signature) = sign(request, &params).ok()?.into_parts();
        for header in instructions.into_parts().0 {
            let mut value = HeaderValue::from_str(header.value()).ok()?;
            value.set_sensitive(true);
            head.headers.insert(header.name(), value);
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn head(target: &str, scope: &str) -> Parts {
        let claim =
            format!("AWS4-HMAC-SHA256 Credential=id/{scope}/aws4_request,SignedHeaders=range,Signature=0");
        let request = hyper::Request::get(target).header(HOST, "a.test").header(AUTHORIZATION, claim);
        let request = request.header("range", "bytes=0-9").header("x-amz-security-token", "the guest's");
        request.body(()).unwrap().into_parts().0
    }

    #[test]
    fn the_host_is_always_signed_and_the_guests_token_is_never_sent() {
        for (target, token) in [("/", None), ("https://a.test/", Some("real"))] {
            let mut head = head(target, "20200101/eu-west-1/s3");
            let keys = Credentials::new("AKID", "key", token.map(String::from), None, "test");
            Claim::of(&head)
                .unwrap()
                .sign(&mut head, &keys, "UNSIGNED-PAYLOAD".into(), SystemTime::UNIX_EPOCH)
                .unwrap();
            let wanted =
                "Credential=AKID/19700101/eu-west-1/s3/aws4_request, SignedHeaders=host;range;x-amz-date";
            assert!(head.headers[AUTHORIZATION].to_str().unwrap().contains(wanted));
            assert_eq!(head.headers.get("x-amz-security-token").map(|sent| sent.to_str().unwrap()), token);
        }
    }

    #[test]
    fn a_scope_holds_only_plain_words() {
        for scope in ["20200101/eu west/s3", "20200101//s3", "20200101/a/b/s3", "20200101/a/s3\""] {
            assert!(Claim::of(&head("/", scope)).is_none(), "{scope}");
        }
    }
}
