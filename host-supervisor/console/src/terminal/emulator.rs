//! Turns a guest's output into frames. Its memory is bounded by the screen's size and the scrollback.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};
use vt100::{Callbacks, Cell, Color, MouseProtocolEncoding, MouseProtocolMode, Parser, Screen};

const MAX_ROWS: u16 = 150;
const MAX_COLUMNS: u16 = 400;
const SCROLLBACK_ROWS: usize = 1000;
const MAX_ANSWER_BYTES: usize = 1024;

#[derive(Clone, Copy, Deserialize)]
pub struct Size {
    pub rows: u16,
    pub columns: u16,
}

impl Size {
    /// A wide character needs two columns, and a wrap two rows.
    pub fn bounded(self) -> Self {
        Self { rows: self.rows.clamp(2, MAX_ROWS), columns: self.columns.clamp(2, MAX_COLUMNS) }
    }

    fn non_zero(self) -> [NonZeroU16; 2] {
        let Self { rows, columns } = self.bounded();
        [rows, columns].map(|count| NonZeroU16::new(count).unwrap_or(NonZeroU16::MIN))
    }
}

/// Cells that look alike, as `[text, columns, foreground, background, flags]`.
#[derive(Clone, Debug, PartialEq, Serialize)]
struct Run(String, u16, i32, i32, u8);

/// This is -1 for the default, up to 255 for the palette, and above that 2^24 plus RGB.
fn encode(color: Color) -> i32 {
    match color {
        Color::Default => -1,
        Color::Idx(index) => index.into(),
        Color::Rgb(red, green, blue) => i32::from_be_bytes([1, red, green, blue]),
    }
}

impl Run {
    fn of(cell: &Cell) -> Self {
        let flags = [cell.bold(), cell.dim(), cell.italic(), cell.underline(), cell.inverse()];
        let flags = flags.into_iter().rev().fold(0, |bits, is_set| bits << 1 | u8::from(is_set));
        let text = if cell.has_contents() { cell.contents() } else { " " };
        Self(
            text.into(),
            1 + u16::from(cell.is_wide()),
            encode(cell.fgcolor()),
            encode(cell.bgcolor()),
            flags,
        )
    }

    /// Any other character may come from a font of another width, and so gets a box of its own.
    fn can_join(&self, next: &Self) -> bool {
        (self.2, self.3, self.4) == (next.2, next.3, next.4) && self.0.is_ascii() && next.0.is_ascii()
    }
}

/// What has changed since the last frame.
#[derive(Serialize)]
pub struct Frame {
    height: usize,
    /// Each has its index.
    rows: Vec<(usize, Vec<Run>)>,
    /// The row and the column, unless it is hidden.
    cursor: Option<(u16, u16)>,
    /// How many rows the view is above the live screen.
    scrolled: usize,
    is_alternate: bool,
    application_cursor: bool,
    bracketed_paste: bool,
    wants_mouse: bool,
}

/// Collects the answers to the queries that full-screen programs wait for. None repeats the guest's text.
#[derive(Default)]
struct Answers(Vec<u8>);

impl Callbacks for Answers {
    fn unhandled_csi(
        &mut self,
        screen: &mut Screen,
        prefix: Option<u8>,
        _: Option<u8>,
        params: &[&[u16]],
        last: char,
    ) {
        let (row, column) = screen.cursor_position();
        let answer = match (prefix, last, params.first().and_then(|param| param.first()).unwrap_or(&0)) {
            _ if self.0.len() > MAX_ANSWER_BYTES => return,
            (None, 'n', 5) => "\x1b[0n".into(),
            (None, 'n', 6) => format!("\x1b[{};{}R", row + 1, (column + 1).min(screen.size().1.get())),
            (None, 'c', 0) => "\x1b[?62;22c".into(),
            _ => return,
        };
        self.0.extend(answer.bytes());
    }
}

pub struct Emulator {
    parser: Parser<Answers>,
    /// The page has these rows.
    sent: Vec<Vec<Run>>,
}

impl Emulator {
    pub fn new(size: Size) -> Self {
        let [rows, columns] = size.non_zero();
        Self {
            parser: Parser::new_with_callbacks(rows, columns, SCROLLBACK_ROWS, Answers::default()),
            sent: Vec::new(),
        }
    }

    pub fn feed(&mut self, output: &[u8]) {
        self.parser.process(output);
    }

    /// Returns what the terminal would type back.
    pub fn take_answers(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.parser.callbacks_mut().0)
    }

    pub fn resize(&mut self, size: Size) {
        let [rows, columns] = size.non_zero();
        self.parser.set_size(rows, columns);
    }

    /// A positive number goes back.
    pub fn scroll(&mut self, rows: isize) {
        let screen = self.parser.screen_mut();
        screen.set_scrollback(screen.scrollback().saturating_add_signed(rows));
    }

    fn row(&self, row: u16) -> Vec<Run> {
        let screen = self.parser.screen();
        let mut runs: Vec<Run> = Vec::new();
        let cells = (0..screen.size().1.get()).filter_map(|column| screen.cell(row, column));
        for run in cells.filter(|cell| !cell.is_wide_continuation()).map(Run::of) {
            match runs.last_mut() {
                Some(last) if last.can_join(&run) => {
                    last.0 += &run.0;
                    last.1 += run.1;
                }
                _ => runs.push(run),
            }
        }
        // Blanks at the end of a row would come along when its text is copied.
        if let Some(Run(text, columns, _, -1, 0)) = runs.last_mut() {
            let blanks = text.len() - text.trim_end_matches(' ').len();
            text.truncate(text.len() - blanks);
            *columns = columns.saturating_sub(blanks as u16);
        }
        runs
    }

    pub fn frame(&mut self) -> Frame {
        let screen = self.parser.screen();
        let now: Vec<_> = (0..screen.size().0.get()).map(|row| self.row(row)).collect();
        let changed = now.iter().enumerate().filter(|&(index, row)| self.sent.get(index) != Some(row));
        let frame = Frame {
            height: now.len(),
            rows: changed.map(|(index, row)| (index, row.clone())).collect(),
            cursor: (!screen.hide_cursor() && screen.scrollback() == 0).then(|| screen.cursor_position()),
            scrolled: screen.scrollback(),
            is_alternate: screen.alternate_screen(),
            application_cursor: screen.application_cursor(),
            bracketed_paste: screen.bracketed_paste(),
            wants_mouse: screen.mouse_protocol_mode() != MouseProtocolMode::None
                && screen.mouse_protocol_encoding() == MouseProtocolEncoding::Sgr,
        };
        self.sent = now;
        frame
    }
}

/// Feeds output in parts. Each part's first bytes also give a new size and a scroll.
#[cfg(any(test, fuzzing))]
pub fn fuzz(data: &[u8]) {
    let mut emulator = Emulator::new(Size { rows: 5, columns: 10 });
    for part in data.split(|&byte| byte == 0) {
        emulator.feed(part);
        if let [rows, columns, scroll, ..] = *part {
            emulator.resize(Size { rows: (rows % 8).into(), columns: (columns % 16).into() });
            emulator.scroll((scroll % 8) as isize - 4);
        }
        let frame = emulator.frame();
        let runs = frame.rows.iter().flat_map(|(_, runs)| runs);
        assert!(runs.into_iter().all(|run| !run.0.contains(char::is_control)));
        assert!(emulator.take_answers().len() < 2 * MAX_ANSWER_BYTES);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use crate::terminal::emulator::{Emulator, Size, fuzz};

    #[test]
    fn a_frame_has_the_changed_rows_as_styled_text() {
        let mut emulator = Emulator::new(Size { rows: 3, columns: 20 });
        assert_eq!(emulator.frame().rows.len(), 3);
        emulator.feed("\x1b]0;title\x07\n<b>\x1b[1;31mred\x1b[m世\x1b[6n\x1b[21t".as_bytes());
        let runs =
            json!([["<b>", 3, -1, -1, 0], ["red", 3, 1, -1, 1], ["世", 2, -1, -1, 0], ["", 0, -1, -1, 0]]);
        assert_eq!(json!(emulator.frame().rows), json!([[1, runs]]));
        assert_eq!(emulator.take_answers(), b"\x1b[2;9R");
        assert!(emulator.frame().rows.is_empty());
    }

    /// Another crate's features could give the parser a buffer that grows.
    #[test]
    fn an_endless_string_is_not_kept() {
        struct Title(usize);
        impl vt100::Callbacks for Title {
            fn set_window_title(&mut self, _: &mut vt100::Screen, title: &[u8]) {
                self.0 = title.len();
            }
        }
        let [rows, columns] = Size { rows: 2, columns: 2 }.non_zero();
        let mut parser = vt100::Parser::new_with_callbacks(rows, columns, 0, Title(0));
        parser.process(format!("\x1b]2;{}\x07", "x".repeat(100_000)).as_bytes());
        assert!((1..=1024).contains(&parser.callbacks().0));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn any_output_gives_only_text(
            output in "(\x1b\\[\\??[0-9;]{0,5}[@-~]|\x1b\\[\\?1049[hl]|\x1b[ -~]|[\\x00-\\x1f]|\\x00|[a-c世é\u{301}\u{9b}]{1,9}){0,40}"
        ) {
            fuzz(output.as_bytes());
        }
    }
}
