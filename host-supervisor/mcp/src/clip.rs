//! Keeps the start and the end of any amount of output, in bounded memory.

use std::collections::VecDeque;

pub struct ClippedOutput {
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    omitted: u64,
}

impl ClippedOutput {
    pub fn new(limit: usize) -> Self {
        Self { half: limit / 2, head: Vec::new(), tail: VecDeque::new(), omitted: 0 }
    }

    pub fn push(&mut self, data: &[u8]) {
        let (head, rest) = data.split_at(data.len().min(self.half - self.head.len()));
        self.head.extend(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.omitted += excess as u64;
    }

    /// The text ends with a newline, unless it is empty.
    pub fn into_text(mut self) -> String {
        if self.omitted > 0 {
            self.head.extend(format!("\n[{} bytes left out]\n", self.omitted).bytes());
        }
        self.head.extend(self.tail);
        if self.head.last().is_some_and(|&last| last != b'\n') {
            self.head.push(b'\n');
        }
        String::from_utf8_lossy(&self.head).into()
    }
}

#[test]
fn only_the_middle_is_left_out_however_the_output_is_split() {
    let clipped = |text: &str, piece| {
        let mut clip = ClippedOutput::new(8);
        text.as_bytes().chunks(piece).for_each(|data| clip.push(data));
        clip.into_text()
    };
    for piece in 1..20 {
        assert_eq!(clipped("", piece), "");
        assert_eq!(clipped("abcéfgh", piece), "abcéfgh\n");
        assert_eq!(clipped("0123456789abcdef", piece), "0123\n[8 bytes left out]\ncdef\n");
    }
}
