//! The flags that bound what one server makes and returns.

use airlock_common::units::parse_size;

#[derive(clap::Args, Clone, Copy)]
pub struct Limits {
    /// How much of a command's output, or of a file, one result holds
    #[arg(long, value_name = "SIZE", default_value = "24K", value_parser = parse_output_size)]
    pub(crate) max_output: usize,
    /// How many forks may exist at once
    #[arg(long, value_name = "N", default_value = "8")]
    pub(crate) max_forks: usize,
    /// How many checkpoints may exist at once
    #[arg(long, value_name = "N", default_value = "16")]
    pub(crate) max_checkpoints: usize,
}

fn parse_output_size(text: &str) -> Result<usize, String> {
    let size = Some(parse_size(text)? as usize).filter(|size| (1 << 10..=16 << 20).contains(size));
    size.ok_or_else(|| "give a size from 1K to 16M".into())
}
