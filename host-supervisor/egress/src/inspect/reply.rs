//! The guest gets either the server's reply, streamed and scrubbed if need be, or the gateway's own.

use std::io::{self, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::ext::ReasonPhrase;
use hyper::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, TRANSFER_ENCODING};
use hyper::{HeaderMap, Response, StatusCode};

use super::request_guard::RequestGuard;
use super::scrub::{Patterns, Scrubber};
use crate::audit::Outcome;

/// Deflate expands a thousandfold at most, so this bounds what one step can make.
const DECODE_STEP_BYTES: usize = 256;
const MAX_DECODED_BYTES: usize = 32 << 10;

pub enum Reply {
    Local(Option<Bytes>),
    Relayed(Box<Relay>),
}

pub struct Relay {
    body: Incoming,
    decoder: Option<Decoder>,
    undecoded: Bytes,
    scrubber: Option<Scrubber>,
    /// This is set at the body's end, to the trailers that are still to be sent.
    ended: Option<Option<HeaderMap>>,
    guard: RequestGuard,
}

pub enum Decoder {
    Gzip(MultiGzDecoder<Vec<u8>>),
    Deflate(ZlibDecoder<Vec<u8>>),
}

impl Decoder {
    /// Decodes the start of `input`.
    fn step(&mut self, input: &mut Bytes) -> io::Result<Vec<u8>> {
        let mut output = Vec::new();
        while !input.is_empty() && output.len() < MAX_DECODED_BYTES {
            let part = input.split_to(input.len().min(DECODE_STEP_BYTES));
            output.append(match self {
                Self::Gzip(gzip) => {
                    gzip.write_all(&part).and_then(|()| gzip.flush()).map(|()| gzip.get_mut())?
                }
                Self::Deflate(zlib) => {
                    zlib.write_all(&part).and_then(|()| zlib.flush()).map(|()| zlib.get_mut())?
                }
            });
        }
        Ok(output)
    }

    /// The guest can't check a checksum that it never sees.
    fn finish(&mut self) -> io::Result<()> {
        match self {
            Self::Gzip(gzip) => gzip.try_finish(),
            Self::Deflate(zlib) => zlib.try_finish(),
        }
    }
}

pub fn gateway_error(status: StatusCode, reason: &str) -> Response<Reply> {
    let mut response = Response::new(Reply::Local(Some(format!("airlock: {reason}\n").into())));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    response
}

fn scrub_headers(headers: &mut HeaderMap, patterns: &Patterns) {
    let leaking: Vec<_> =
        headers.keys().filter(|name| patterns.occur_ignoring_case(name.as_str())).cloned().collect();
    leaking.iter().for_each(|name| drop(headers.remove(name)));
    for value in headers.values_mut() {
        *value = HeaderValue::from_bytes(&patterns.replace(value.as_bytes()))
            .unwrap_or(HeaderValue::from_static(""));
    }
}

/// Scrubs a reply's head, and makes it describe the body as the guest will get it.
pub fn scrub_head(
    response: &mut Response<Incoming>,
    patterns: &Patterns,
    is_head: bool,
) -> Result<Option<Decoder>, &'static str> {
    let has_body = !is_head && !response.body().is_end_stream();
    response.extensions_mut().remove::<ReasonPhrase>();
    let headers = response.headers_mut();
    let mut codings = Vec::new();
    for list in [CONTENT_ENCODING, TRANSFER_ENCODING].iter().flat_map(|name| headers.get_all(name)) {
        codings.extend(
            list.as_bytes().split(|&c| c == b',').map(|coding| coding.trim_ascii().to_ascii_lowercase()),
        );
    }
    codings.retain(|coding| !matches!(&coding[..], b"" | b"identity" | b"chunked"));
    if has_body {
        [CONTENT_ENCODING, CONTENT_LENGTH, TRANSFER_ENCODING]
            .iter()
            .for_each(|name| drop(headers.remove(name)));
    }
    scrub_headers(headers, patterns);
    match codings.iter().map(Vec::as_slice).filter(|_| has_body).collect::<Vec<_>>()[..] {
        [] => Ok(None),
        [b"gzip" | b"x-gzip"] => Ok(Some(Decoder::Gzip(MultiGzDecoder::new(Vec::new())))),
        [b"deflate"] => Ok(Some(Decoder::Deflate(ZlibDecoder::new(Vec::new())))),
        _ => Err("the reply is in an encoding that was not asked for, so secrets can't be scrubbed from it"),
    }
}

impl Reply {
    pub fn relay(
        body: Incoming,
        patterns: Option<Arc<Patterns>>,
        decoder: Option<Decoder>,
        guard: RequestGuard,
    ) -> Self {
        let scrubber = patterns.filter(|_| !body.is_end_stream()).map(Scrubber::new);
        Self::Relayed(Box::new(Relay {
            body,
            decoder,
            undecoded: Bytes::new(),
            scrubber,
            ended: None,
            guard,
        }))
    }
}

impl Relay {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<Frame<Bytes>>>> {
        loop {
            if let Some(trailers) = &mut self.ended {
                return Poll::Ready(Ok(trailers.take().map(Frame::trailers)));
            }
            let data = match &mut self.decoder {
                Some(decoder) if !self.undecoded.is_empty() => decoder.step(&mut self.undecoded)?.into(),
                decoder => match ready!(Pin::new(&mut self.body).poll_frame(cx))
                    .transpose()
                    .map_err(io::Error::other)?
                    .map(Frame::into_data)
                {
                    Some(Ok(data)) if decoder.is_some() => {
                        self.undecoded = data;
                        continue;
                    }
                    Some(Ok(data)) => data,
                    last => {
                        decoder.as_mut().map(Decoder::finish).transpose()?;
                        let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                        match self.end(trailers) {
                            rest if rest.is_empty() => continue,
                            rest => return Poll::Ready(Ok(Some(Frame::data(rest.into())))),
                        }
                    }
                },
            };
            let clean = self.scrubber.as_mut().map_or(data.clone(), |scrubber| scrubber.push(&data).into());
            if !clean.is_empty() {
                return Poll::Ready(Ok(Some(Frame::data(clean))));
            }
        }
    }

    /// Returns what the scrubber still held.
    fn end(&mut self, mut trailers: Option<HeaderMap>) -> Vec<u8> {
        if let Some((trailers, scrubber)) = trailers.as_mut().zip(self.scrubber.as_ref()) {
            scrub_headers(trailers, &scrubber.patterns);
        }
        self.ended = Some(trailers);
        self.scrubber.as_mut().map(Scrubber::finish).unwrap_or_default()
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let relay = match self.get_mut() {
            Self::Local(text) => return Poll::Ready(text.take().map(|text| Ok(Frame::data(text)))),
            Self::Relayed(relay) => relay,
        };
        let next = ready!(relay.poll_next(cx));
        match &next {
            Ok(frame) => {
                let len = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
                relay.guard.traffic.received.fetch_add(len as u64, Relaxed);
            }
            Err(error) => {
                relay.guard.update_entry(|entry| entry.failed(format_args!("the reply broke off: {error}")))
            }
        }
        Poll::Ready(next.transpose())
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Local(text) => text.is_none(),
            Self::Relayed(relay) => relay.scrubber.is_none() && relay.body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Local(text) => SizeHint::with_exact(text.as_ref().map_or(0, Bytes::len) as u64),
            Self::Relayed(relay) if relay.scrubber.is_none() => relay.body.size_hint(),
            Self::Relayed(_) => SizeHint::default(),
        }
    }
}
