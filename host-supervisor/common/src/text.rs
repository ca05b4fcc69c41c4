//! Makes a guest's text safe for terminals, logs and tables.

const MAX_LINE: usize = 2000;

/// One bounded line, with control characters and bytes that aren't UTF-8 spelled out.
pub fn line(bytes: &[u8]) -> String {
    let mut text = escape(&bytes[..bytes.len().min(MAX_LINE)]);
    if bytes.len() > MAX_LINE {
        text.push('…');
    }
    text
}

/// As [`line`], for text that must stay whole, such as a path.
pub fn escape(bytes: &[u8]) -> String {
    let mut text = String::new();
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '"' | '\'' | '\\' => text.push(character),
                // This also covers the invisible marks that reorder text.
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The last lines of a console, escaped and indented.
pub fn last_lines(bytes: &[u8], count: usize) -> String {
    let lines: Vec<&[u8]> =
        bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|l| !l.is_empty()).collect();
    lines[lines.len().saturating_sub(count)..]
        .iter()
        .map(|l| format!("\n  {}", line(&l[..l.len().min(200)])))
        .collect()
}

#[test]
fn escapes_and_reordering_marks_are_spelled_out() {
    assert_eq!(line("é \"a\"\n\x1b[2J\u{202e}".as_bytes()), "é \"a\"\\n\\u{1b}[2J\\u{202e}");
    assert_eq!(line(b"a\xff"), "a\\xff");
    assert_eq!(last_lines(b"one\r\ntwo\r\n\r\nthree\x07", 2), "\n  two\n  three\\u{7}");
}
