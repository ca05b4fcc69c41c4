//! Picks a range of lines out of a file as it streams by, in bounded memory.

use std::ops::Range;

use airlock_common::error::{Result, error};

pub struct Lines {
    wanted: Range<u64>,
    limit: usize,
    /// The next byte belongs to this line.
    line: u64,
    mid_line: bool,
    kept: Vec<u8>,
    /// The note tells the model why the rest of the file was left out.
    note: Option<String>,
}

impl Lines {
    pub fn new(first: u64, count: u64, limit: usize) -> Self {
        let wanted = first..first.saturating_add(count);
        Self { wanted, limit, line: 1, mid_line: false, kept: Vec::new(), note: None }
    }

    /// Returns whether more is wanted.
    pub fn push(&mut self, data: &[u8]) -> bool {
        for piece in data.split_inclusive(|&byte| byte == b'\n') {
            if self.line >= self.wanted.start {
                self.note = self.keep(piece);
                if self.note.is_some() {
                    return false;
                }
            }
            self.mid_line = !piece.ends_with(b"\n");
            self.line += u64::from(!self.mid_line);
        }
        true
    }

    fn keep(&mut self, piece: &[u8]) -> Option<String> {
        let line = self.line;
        let room = self.limit - self.kept.len();
        if line < self.wanted.end && piece.len() <= room {
            self.kept.extend(piece);
            return None;
        }
        if line == self.wanted.start {
            self.kept.extend(&piece[..room]);
            return Some(format!(
                "\n[line {line} is cut at {} bytes; read the rest with a command]",
                self.limit
            ));
        }
        self.kept.truncate(self.kept.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        Some(format!("[more follows, from first_line {line}]"))
    }

    pub fn into_text(self) -> Result<String> {
        if self.kept.contains(&0) {
            return Err(error!(Invalid, "the file is not text; look at it with a command, such as od"));
        }
        if self.kept.is_empty() && self.wanted.start > 1 {
            let last = self.line - u64::from(!self.mid_line);
            return Err(error!(Invalid, "first_line is past the end; the file has {last} lines"));
        }
        Ok(format!("{}{}", String::from_utf8_lossy(&self.kept), self.note.unwrap_or_default()))
    }
}

#[test]
fn a_range_is_the_same_however_the_file_is_split() {
    for piece in 1..20 {
        let read = |text: &str, first, count| {
            let mut lines = Lines::new(first, count, 10);
            let _ = text.as_bytes().chunks(piece).all(|data| lines.push(data));
            lines.into_text().unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(read("", 1, 1), "");
        assert_eq!(read("a\nb\nc", 2, u64::MAX), "b\nc");
        assert_eq!(read("a\nb\n", 2, 1), "b\n");
        assert_eq!(read("a\nb\nc", 2, 1), "b\n[more follows, from first_line 3]");
        assert_eq!(read("one\ntwo\nthree\n", 1, 9), "one\ntwo\n[more follows, from first_line 3]");
        assert!(read("a\n0123456789abc", 2, 9).starts_with("0123456789\n[line 2 is cut"));
        assert!(read("a\nb\n", 3, 1).ends_with("has 2 lines") && read("a\nb", 3, 1).ends_with("has 2 lines"));
        assert!(read("a\0", 1, 1).contains("not text"));
    }
}
