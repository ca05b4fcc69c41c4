//! `--checkpoint-on`, and going back to such a checkpoint.

use crate::Test;

pub fn tests() -> Vec<Test> {
    Vec::new()
}
