//! What the web servers answer.

use std::io::{self, Read};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::{GzEncoder, ZlibEncoder};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::upgrade::OnUpgrade;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};

use super::web::Site;
use super::{TOKEN, aws};
use crate::Cmd;

type Body = UnsyncBoxBody<Bytes, hyper::Error>;

/// The answer to the sample key of RFC 6455, which the probe sends.
const WEBSOCKET_ACCEPT: &str = "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=";

pub async fn reply(site: &Site, mut request: Request<Incoming>) -> Response<Body> {
    let uri = request.uri().clone();
    let reply = Response::builder();
    let (route, rest) = uri.path()[1..].split_once('/').unwrap_or((&uri.path()[1..], ""));
    let credential = request.headers().get("authorization").map_or("", |value| value.to_str().unwrap());
    let credential = credential.to_owned();
    let host = request.headers().get("host").map_or(uri.host(), |host| host.to_str().ok());
    let reply = match route {
        _ if host.is_some_and(|host| host.starts_with(aws::HOST)) => {
            return aws::reply(&site.folder, request).await.map(full_body);
        }
        "echo" => reply.body(full_body(request.into_body().collect().await.unwrap().to_bytes())),
        "never" => std::future::pending().await,
        "status" => reply.status(rest).body(full_body("")),
        "redirect" => reply.status(302).header("location", uri.query().unwrap()).body(full_body("")),
        "leak" => return leak(rest, &credential),
        "query" => reply.body(full_body(format!("{}\n", uri.query().unwrap_or_default()))),
        "git" => return git(site, "repo", rest, request).await,
        "private.git" if credential == basic("x-access-token", TOKEN) => {
            return git(site, route, rest, request).await;
        }
        "private.git" => reply.status(401).header("www-authenticate", "Basic realm=git").body(full_body("")),
        "feed" => {
            let pieces = UnboundedReceiverStream::new(site.feed.lock().unwrap().take().unwrap());
            reply.header("content-type", "text/event-stream").body(streamed(pieces.map(Frame::data)))
        }
        "files" if rest.ends_with('/') => {
            let index = std::fs::read(site.folder.join(rest).join("index.html")).unwrap_or_default();
            reply.header("content-type", "text/html").body(full_body(index))
        }
        "files" => match std::fs::read(site.folder.join(rest)) {
            Ok(data) => reply.body(full_body(data)),
            Err(_) => reply.status(404).body(full_body("")),
        },
        "socket" => {
            tokio::spawn(websocket(hyper::upgrade::on(&mut request), credential));
            let reply = reply.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            reply.header("sec-websocket-accept", WEBSOCKET_ACCEPT).body(full_body(""))
        }
        _ => reply.body(full_body("hello\n")),
    };
    reply.unwrap()
}

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

fn full_body(data: impl Into<Bytes>) -> Body {
    Full::new(data.into()).map_err(|never| match never {}).boxed_unsync()
}

fn streamed(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(frames.map(Ok)).boxed_unsync()
}

/// Sends each byte in a write of its own.
fn byte_by_byte(data: Vec<u8>) -> Body {
    let bytes = tokio_stream::iter(data).then(|byte| async move {
        tokio::time::sleep(Duration::from_millis(2)).await;
        byte
    });
    streamed(bytes.map(|byte| Frame::data(vec![byte].into())))
}

fn compressed(mut encoder: impl Read) -> Vec<u8> {
    let mut data = Vec::new();
    encoder.read_to_end(&mut data).unwrap();
    data
}

/// Gives the request's credential back between angle brackets, in one of the ways that servers do.
fn leak(form: &str, credential: &str) -> Response<Body> {
    let value = credential.split_once(' ').map_or("", |(_scheme, value)| value);
    let line = |text: &str| format!("<{text}>\n").into_bytes();
    let reply = Response::builder();
    let plain = line(value);
    let level = Compression::default();
    let reply = match form {
        "plain" => reply.body(full_body(plain)),
        "split" => reply.body(byte_by_byte(plain)),
        "gzip" => reply
            .header("content-encoding", form)
            .body(byte_by_byte(compressed(GzEncoder::new(&plain[..], level)))),
        "deflate" => reply
            .header("content-encoding", form)
            .body(full_body(compressed(ZlibEncoder::new(&plain[..], level)))),
        "unknown" => reply.header("content-encoding", "rot0").body(full_body(plain)),
        "base64" => reply.body(full_body(line(&BASE64_STANDARD.encode(value)))),
        "decoded" => {
            reply.body(full_body(line(str::from_utf8(&BASE64_STANDARD.decode(value).unwrap()).unwrap())))
        }
        "json" => reply.body(full_body(line(serde_json::to_string(value).unwrap().trim_matches('"')))),
        "percent" => {
            let escape = |c: char| if c.is_alphanumeric() { c.into() } else { format!("%{:02X}", c as u8) };
            reply.body(full_body(line(&value.chars().map(escape).collect::<String>())))
        }
        "header" => reply.header("x-leak", format!("<{value}>")).body(full_body("")),
        "trailer" => {
            let trailers =
                HeaderMap::from_iter([("x-leak".parse().unwrap(), format!("<{value}>").parse().unwrap())]);
            let frames = [Frame::data("body\n".into()), Frame::trailers(trailers)];
            reply.header("trailer", "x-leak").body(streamed(tokio_stream::iter(frames)))
        }
        _ => panic!("no form {form}"),
    };
    reply.unwrap()
}

/// Git's smart protocol, for fetches and pushes.
async fn git(site: &Site, repository: &str, path: &str, request: Request<Incoming>) -> Response<Body> {
    let is_push = request.uri().to_string().ends_with("git-receive-pack");
    let service = if is_push { "receive-pack" } else { "upload-pack" };
    let git = Cmd::new("git").arg(service).arg("--stateless-rpc").arg(site.folder.join(repository));
    let (kind, data) = if path == "info/refs" {
        let title = format!("# service=git-{service}\n");
        let refs = git.arg("--advertise-refs").run().stdout;
        ("advertisement", [format!("{:04x}{title}0000", title.len() + 4).into_bytes(), refs].concat())
    } else {
        ("result", git.input(request.into_body().collect().await.unwrap().to_bytes()).run().stdout)
    };
    let kind = format!("application/x-git-{service}-{kind}");
    Response::builder().header("content-type", kind).body(full_body(data)).unwrap()
}

/// Sends `greeting`, then gives back each short text frame.
async fn websocket(upgrade: OnUpgrade, greeting: String) -> io::Result<()> {
    let mut stream = TokioIo::new(upgrade.await.unwrap());
    let mut text = greeting.into_bytes();
    loop {
        stream.write_all(&[&[0x81, text.len() as u8], &text[..]].concat()).await?;
        stream.flush().await?;
        let mut head = [0; 6];
        stream.read_exact(&mut head).await?;
        text = vec![0; usize::from(head[1] & 0x7f)];
        stream.read_exact(&mut text).await?;
        text.iter_mut().zip(head[2..].iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
    }
}
