//! Reads a multipart form in constant memory.
//!
//! The parser buffers all that is ready, and all that comes before a field's data. So it is handed a chunk only when
//! it can't go on without one, and only so many for one step.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use airlock_common::locks::lock;
use bytes::Bytes;
use tokio_stream::{Stream, StreamExt};

use crate::failure::{Failure, Outcome};

/// This bounds a preamble, and a field's headers.
const MAX_STEP_BYTES: usize = 1 << 20;

pub type Upload = Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>;

/// The parser's input: what the body gave last, until the parser takes it. It wakes nobody.
#[derive(Clone, Default)]
struct Slot(Arc<Mutex<Option<Option<io::Result<Bytes>>>>>);

impl Stream for Slot {
    type Item = io::Result<Bytes>;

    fn poll_next(self: Pin<&mut Self>, _: &mut Context) -> Poll<Option<Self::Item>> {
        lock(&self.0).take().map_or(Poll::Pending, Poll::Ready)
    }
}

struct Feeder {
    body: Upload,
    slot: Slot,
    step_bytes: usize,
    has_ended: bool,
}

impl Feeder {
    fn drive<T>(
        &mut self,
        context: &mut Context,
        mut step: impl FnMut(&mut Context) -> Poll<multer::Result<T>>,
    ) -> Poll<Outcome<T>> {
        loop {
            if let Poll::Ready(outcome) = step(context) {
                self.step_bytes = 0;
                return Poll::Ready(outcome.map_err(Failure::invalid));
            }
            if self.has_ended || self.step_bytes > MAX_STEP_BYTES {
                let cause = "the form is cut short, or has over 1 MiB between its fields; check its boundary";
                return Poll::Ready(Err(Failure::invalid(cause)));
            }
            let next = ready!(self.body.as_mut().poll_next(context));
            self.has_ended = next.is_none();
            self.step_bytes += next.iter().flatten().map(Bytes::len).sum::<usize>();
            *lock(&self.slot.0) = Some(next);
        }
    }
}

pub struct Form {
    parser: multer::Multipart<'static>,
    feeder: Feeder,
}

/// A field named `file`, which is a stream of its data.
pub struct File<'a> {
    field: multer::Field<'static>,
    feeder: &'a mut Feeder,
}

impl Form {
    pub fn new(body: Upload, boundary: String) -> Self {
        let slot = Slot::default();
        let parser = multer::Multipart::new(slot.clone(), boundary);
        Self { parser, feeder: Feeder { body, slot, step_bytes: 0, has_ended: false } }
    }

    /// Other fields are skipped.
    pub async fn next_file(&mut self) -> Outcome<Option<File<'_>>> {
        let Self { parser, feeder } = self;
        loop {
            let next = std::future::poll_fn(|context| {
                feeder.drive(context, |context| parser.poll_next_field(context))
            });
            let Some(field) = next.await? else { return Ok(None) };
            if field.name() == Some("file") {
                return Ok(Some(File { field, feeder }));
            }
            let mut other = File { field, feeder: &mut *feeder };
            while other.try_next().await?.is_some() {}
        }
    }
}

impl File<'_> {
    pub fn name(&self) -> Option<&str> {
        self.field.file_name()
    }
}

impl Stream for File<'_> {
    type Item = Outcome<Bytes>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        let Self { field, feeder } = self.get_mut();
        let step = |context: &mut Context| Pin::new(&mut *field).poll_next(context).map(Option::transpose);
        feeder.drive(context, step).map(Result::transpose)
    }
}
