//! gRPC's framing of messages, for the streams whose bytes tonic would copy once more.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use prost::Message;

/// A flag for compression, and a length.
const PREFIX_LEN: usize = 5;
/// This is tonic's limit too.
const MAX_MESSAGE_LEN: usize = 4 << 20;

pub fn put_prefix(wire: &mut Vec<u8>, len: usize) {
    wire.put_u8(0);
    wire.put_u32(len as u32);
}

pub fn encode(message: &impl Message) -> Bytes {
    let len = message.encoded_len();
    let mut wire = Vec::with_capacity(PREFIX_LEN + len);
    put_prefix(&mut wire, len);
    message.encode(&mut wire).expect("a vector has room");
    wire.into()
}

/// Finds the messages in a stream's chunks. One that lies within a chunk is not copied.
#[derive(Default)]
pub struct Decoder {
    partial: BytesMut,
    chunk: Bytes,
}

fn full_len(wire: &[u8]) -> Option<usize> {
    let [_, len @ ..] = *wire.first_chunk::<PREFIX_LEN>()?;
    Some(PREFIX_LEN + u32::from_be_bytes(len) as usize)
}

impl Decoder {
    /// Call this only once [`Self::decode`] has used up the last chunk.
    pub fn feed(&mut self, chunk: Bytes) {
        self.chunk = chunk;
    }

    pub fn decode<M: Message + Default>(&mut self) -> io::Result<Option<M>> {
        let message = self.split()?.map(|wire| M::decode(wire.slice(PREFIX_LEN..)));
        Ok(message.transpose()?)
    }

    fn split(&mut self) -> io::Result<Option<Bytes>> {
        if self.partial.is_empty()
            && let Some(len) = full_len(&self.chunk).filter(|&len| len <= self.chunk.len())
        {
            return Ok(Some(self.chunk.split_to(len)));
        }
        while !self.chunk.is_empty() {
            let len = full_len(&self.partial).unwrap_or(PREFIX_LEN);
            if len > PREFIX_LEN + MAX_MESSAGE_LEN {
                return Err(io::Error::new(io::ErrorKind::InvalidData, "a message is too large"));
            }
            let missing = len - self.partial.len();
            self.partial.reserve(missing);
            self.partial.put((&mut self.chunk).take(missing));
            if full_len(&self.partial) == Some(self.partial.len()) {
                return Ok(Some(std::mem::take(&mut self.partial).freeze()));
            }
        }
        Ok(None)
    }
}

#[test]
fn a_message_that_is_too_large_is_refused_before_it_is_buffered() {
    let mut decoder = Decoder::default();
    decoder.feed(Bytes::from_static(b"\0\xff\0\0\0more"));
    assert!(decoder.decode::<()>().is_err() && decoder.partial.len() == PREFIX_LEN);
}
