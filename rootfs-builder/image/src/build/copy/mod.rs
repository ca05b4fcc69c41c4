//! `COPY` and `ADD`. They run no code of the image's, so they need no sandbox.

mod download;
mod filter;
mod mode;
mod output;
mod selection;
mod spec;

pub(super) use self::download::Download;
#[cfg(fuzzing)]
pub(crate) use self::mode::Mode;
pub(super) use self::output::LayerOutput;
pub(super) use self::selection::Selection;
pub(super) use self::spec::CopySpec;
