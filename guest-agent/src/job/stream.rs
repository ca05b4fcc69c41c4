//! The gRPC framing of an `Attach` stream. tonic would copy every byte of a transfer once more in each direction.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use airlock_protocol::framing::{self, Decoder};
use airlock_protocol::guest::{FromJob, Output, ToJob, from_job};
use bytes::Bytes;
use hyper::HeaderMap;
use hyper::body::{Body, Frame, Incoming};
use hyper::header::HeaderValue;
use prost::Message;
use tokio::sync::mpsc;
use tonic::Code;

/// Less output than this is cheaper to copy than to send apart.
const MIN_UNCOPIED_LEN: usize = 16 << 10;
/// `FromJob.output` and `Output.data` both have this key: field 2, with a length.
const FIELD_KEY: u8 = 2 << 3 | 2;

pub struct Requests {
    body: Incoming,
    decoder: Decoder,
}

impl Requests {
    pub fn new(body: Incoming) -> Self {
        Self { body, decoder: Decoder::default() }
    }

    /// Returns `None` if the stream has ended or broken.
    pub async fn next(&mut self) -> Option<ToJob> {
        loop {
            if let Some(message) = self.decoder.decode().ok()? {
                return Some(message);
            }
            let frame = std::future::poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await;
            self.decoder.feed(frame?.ok()?.into_data().ok()?);
        }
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
    framing::put_prefix(wire, head.len() + bulk.as_ref().map_or(0, Bytes::len));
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
            let mut decoder = Decoder::default();
            let mut received = Vec::new();
            for frame in wire.chunks(frame_len) {
                decoder.feed(Bytes::copy_from_slice(frame));
                received.extend(std::iter::from_fn(|| decoder.decode::<FromJob>().unwrap()));
            }
            prop_assert_eq!(received, sent);
        }
    }
}
