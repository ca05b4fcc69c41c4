//! Frames links on a serial port, which has no connections of its own.
//!
//! The host opens a link with a hello that holds a nonce, and sends nothing more until the agent has
//! echoed it. So a hello is always the last thing on the wire, and the agent need only look at the end
//! of what it has read. The host's data travels in frames (length, payload, end mark), so that a frame
//! cut short can't be completed by the next hello. The guest's data needs no frames.

use bytes::{Buf, BufMut, BytesMut};

const MAGIC: &[u8; 16] = b"AIRLOCK-NEW-LINK";
const HELLO_LEN: usize = MAGIC.len() + 32;
const HEADER_LEN: usize = 4;
/// A hello is ASCII, so none of its bytes can be mistaken for this.
const END_MARK: u8 = 0xff;
pub const MAX_PAYLOAD: usize = 64 << 10;

pub type Hello = [u8; HELLO_LEN];

pub fn hello(nonce: u128) -> Hello {
    let mut hello = [0; HELLO_LEN];
    hello[..MAGIC.len()].copy_from_slice(MAGIC);
    hello[MAGIC.len()..].copy_from_slice(format!("{nonce:032x}").as_bytes());
    hello
}

/// Frames the start of `data`, and returns how much of it was taken.
pub fn encode(data: &[u8], wire: &mut BytesMut) -> usize {
    let payload = &data[..data.len().min(MAX_PAYLOAD)];
    // Ending the frame inside any copy of the magic keeps data from ever looking like a hello.
    let len = memchr::memmem::find(payload, MAGIC).map_or(payload.len(), |index| index + 1);
    wire.put_u32_le(len as u32);
    wire.put_slice(&payload[..len]);
    wire.put_u8(END_MARK);
    len
}

#[derive(Debug, PartialEq)]
pub enum Received {
    /// The old link has ended, and a new one begins once this is echoed.
    Hello(Hello),
    Data(BytesMut),
}

/// Finds hellos and frames in the bytes that the agent reads from the port.
#[derive(Default)]
pub struct Decoder {
    /// The caller appends the port's bytes here.
    pub wire: BytesMut,
    in_sync: bool,
}

impl Decoder {
    /// Returns how much of the frame that has begun is still to come. Reading little more than that keeps each frame
    /// in a buffer of its own, so that it need not be moved.
    pub fn missing(&self) -> usize {
        let len = self.wire.first_chunk().map_or(0, |len| u32::from_le_bytes(*len) as usize);
        (HEADER_LEN + len.min(MAX_PAYLOAD) + 1).saturating_sub(self.wire.len())
    }

    pub fn decode(&mut self) -> Option<Received> {
        if let Some(&hello) = self.wire.last_chunk::<HELLO_LEN>().filter(|tail| tail.starts_with(MAGIC)) {
            self.wire.clear();
            self.in_sync = true;
            return Some(Received::Hello(hello));
        }
        if self.in_sync {
            let len = u32::from_le_bytes(*self.wire.first_chunk()?) as usize;
            if len <= MAX_PAYLOAD && *self.wire.get(HEADER_LEN + len)? == END_MARK {
                self.wire.advance(HEADER_LEN);
                let frame = self.wire.split_to(len);
                self.wire.advance(1);
                return Some(Received::Data(frame));
            }
            self.in_sync = false;
        }
        self.wire.advance(self.wire.len().saturating_sub(HELLO_LEN));
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn framed(mut data: &[u8]) -> BytesMut {
        let mut wire = BytesMut::new();
        while !data.is_empty() {
            data = &data[encode(data, &mut wire)..];
        }
        wire
    }

    fn feed(decoder: &mut Decoder, wire: &[u8], read_size: usize) -> (Vec<u8>, Vec<Hello>) {
        let mut data = Vec::new();
        let mut hellos = Vec::new();
        for piece in wire.chunks(read_size) {
            decoder.wire.extend_from_slice(piece);
            while let Some(received) = decoder.decode() {
                match received {
                    Received::Data(bytes) => data.extend_from_slice(&bytes),
                    Received::Hello(hello) => hellos.push(hello),
                }
            }
        }
        (data, hellos)
    }

    fn data_with_markers() -> impl Strategy<Value = Vec<u8>> {
        let piece = prop_oneof![
            prop::collection::vec(any::<u8>(), 0..40),
            Just(hello(9).to_vec()),
            Just(vec![END_MARK; 3]),
        ];
        prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn a_cut_anywhere_gives_a_prefix_then_a_whole_new_link(
            old in data_with_markers(), new in data_with_markers(), cut in any::<prop::sample::Index>(), read_size in 1..90usize,
        ) {
            let mut decoder = Decoder::default();
            prop_assert_eq!(feed(&mut decoder, &hello(1), read_size), (vec![], vec![hello(1)]));
            let mut wire = framed(&old);
            wire.truncate(cut.index(wire.len() + 1));
            wire.extend_from_slice(&hello(2));
            let (data, hellos) = feed(&mut decoder, &wire, read_size);
            prop_assert!(old.starts_with(&data));
            prop_assert_eq!(hellos, vec![hello(2)]);
            prop_assert_eq!(feed(&mut decoder, &framed(&new), read_size), (new, vec![]));
        }
    }
}
