//! The gRPC framing of an `Attach` stream. tonic would copy every byte of a transfer once more in each direction.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use airlock_protocol::guest::{FromJob, Output, ToJob, from_job};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::HeaderValue;
use prost::Message;
use tokio::sync::mpsc;
use tonic::Code;

/// A flag for compression, and a length.
const PREFIX_LEN: usize = 5;
/// This is tonic's limit too.
const MAX_MESSAGE_LEN: usize = 4 << 20;
/// Less output than this is cheaper to copy than to send apart.
const MIN_UNCOPIED_LEN: usize = 16 << 10;
/// `FromJob.output` and `Output.data` both have this key: field 2, with a length.
const FIELD_KEY: u8 = 2 << 3 | 2;

/// Splits the frames of a body into messages. One that lies within a frame is not copied.
#[derive(Default)]
struct Splitter {
    partial: BytesMut,
    frame: Bytes,
}

fn full_len(wire: &[u8]) -> Option<usize> {
    let [_, len @ ..] = *wire.first_chunk::<PREFIX_LEN>()?;
    Some(PREFIX_LEN + u32::from_be_bytes(len) as usize)
}

impl Splitter {
    /// Returns `None` once it has used up its frame.
    fn next(&mut self) -> Option<Bytes> {
        if self.partial.is_empty()
            && let Some(len) = full_len(&self.frame).filter(|&len| len <= self.frame.len())
        {
            return Some(self.frame.split_to(len).split_off(PREFIX_LEN));
        }
        while !self.frame.is_empty() {
            let missing = full_len(&self.partial).unwrap_or(PREFIX_LEN) - self.partial.len();
            self.partial.put((&mut self.frame).take(missing));
            if full_len(&self.partial) == Some(self.partial.len()) {
                return Some(std::mem::take(&mut self.partial).freeze().split_off(PREFIX_LEN));
            }
        }
        None
    }
}

pub struct Requests {
    body: Incoming,
    splitter: Splitter,
}

impl Requests {
    pub fn new(body: Incoming) -> Self {
        Self { body, splitter: Splitter::default() }
    }

    /// Returns `None` if the stream has ended or broken.
    pub async fn next(&mut self) -> Option<ToJob> {
        while self.splitter.partial.len() <= MAX_MESSAGE_LEN {
            if let Some(message) = self.splitter.next() {
                return ToJob::decode(message).ok();
            }
            let frame = std::future::poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await;
            self.splitter.frame = frame?.ok()?.into_data().ok()?;
        }
        None
    }
}

/// An error ends the stream, and tells the host to try another link.
pub type Event = Result<FromJob, &'static str>;

/// Appends a message, but for bulk output, which it returns to be sent next.
fn encode(event: FromJob, wire: &mut Vec<u8>) -> Option<Bytes> {
    let mut head = Vec::new();
    let bulk = match event.message {
        Some(from_job::Message::Output(Output { offset, data, stderr }))
            if data.len() >= MIN_UNCOPIED_LEN =>
        {
            let mut fields = Output { offset, stderr, data: Bytes::new() }.encode_to_vec();
            fields.push(FIELD_KEY);
            let _ = prost::encode_length_delimiter(data.len(), &mut fields);
            head.push(FIELD_KEY);
            let _ = prost::encode_length_delimiter(fields.len() + data.len(), &mut head);
            head.extend(fields);
            Some(data)
        }
        message => {
            head = FromJob { message }.encode_to_vec();
            None
        }
    };
    wire.put_u8(0);
    wire.put_u32((head.len() + bulk.as_ref().map_or(0, Bytes::len)) as u32);
    wire.extend(head);
    bulk
}

fn trailers(code: Code, message: &'static str) -> Frame<Bytes> {
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", (code as i32).into());
    if !message.is_empty() {
        trailers.insert("grpc-message", HeaderValue::from_static(message));
    }
    Frame::trailers(trailers)
}

pub struct Events {
    queue: mpsc::Receiver<Event>,
    next: Option<Frame<Bytes>>,
    has_ended: bool,
}

impl Events {
    pub fn new(queue: mpsc::Receiver<Event>) -> Self {
        Self { queue, next: None, has_ended: false }
    }
}

impl Body for Events {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let mut wire = Vec::new();
        while self.next.is_none() && !self.has_ended {
            let Poll::Ready(event) = self.queue.poll_recv(cx) else { break };
            self.has_ended = !matches!(event, Some(Ok(_)));
            self.next = match event {
                Some(Ok(event)) => encode(event, &mut wire).map(Frame::data),
                Some(Err(reason)) => Some(trailers(Code::Unavailable, reason)),
                None => Some(trailers(Code::Ok, "")),
            };
        }
        match if wire.is_empty() { self.next.take() } else { Some(Frame::data(wire.into())) } {
            None if !self.has_ended => Poll::Pending,
            frame => Poll::Ready(frame.map(Ok)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn messages_come_back_whole_however_the_frames_fall(
            outputs in prop::collection::vec((any::<u64>(), any::<bool>(), prop_oneof![0..9usize, 16_000..17_000usize]), 0..6),
            frame_len in prop_oneof![1..9usize, 9..40_000usize],
        ) {
            let output = |(offset, stderr, len)| Output { offset, stderr, data: vec![len as u8; len].into() };
            let outputs = outputs.into_iter().map(output).map(from_job::Message::Output).map(FromJob::from);
            let sent: Vec<_> = outputs.chain([FromJob::default()]).collect();
            let mut wire = Vec::new();
            for event in &sent {
                let bulk = encode(event.clone(), &mut wire);
                wire.extend(bulk.unwrap_or_default());
            }
            let mut splitter = Splitter::default();
            let mut received = Vec::new();
            for frame in wire.chunks(frame_len) {
                splitter.frame = Bytes::copy_from_slice(frame);
                received.extend(std::iter::from_fn(|| splitter.next()).map(|bytes| FromJob::decode(bytes).unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }
}
