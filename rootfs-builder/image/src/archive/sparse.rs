//! Sparse files, as GNU tar stores them: a map, and then only the parts that are not holes.

use std::collections::VecDeque;
use std::io::{self, Read};

use tar::{GnuExtSparseHeader, GnuSparseHeader, Header};

use super::extensions::parse;
use super::header::BLOCK;
use crate::Error;
use crate::error::malformed;

const MAX_PARTS: usize = 1 << 20;

pub(super) struct Map {
    size: u64,
    /// Each part is an offset and a length.
    parts: VecDeque<(u64, u64)>,
}

impl Map {
    /// The file's size, if the parts lie in order inside it.
    pub(super) fn size(&self) -> Result<u64, Error> {
        let next = |end, &(offset, length): &(u64, u64)| offset.checked_add(length).filter(|_| offset >= end);
        let fits = self.parts.iter().try_fold(0, next).is_some_and(|end| end <= self.size);
        fits.then_some(self.size).ok_or_else(|| malformed(malformed_map()))
    }
}

fn malformed_map() -> io::Error {
    io::Error::other("a sparse file's map is malformed")
}

/// Reads the map that starts in `header`, and goes on in the blocks after it.
pub(super) fn gnu_map(header: &Header, tar: &mut impl Read) -> io::Result<Map> {
    let header = header.as_gnu().ok_or_else(malformed_map)?;
    let read = |parts: &[GnuSparseHeader]| -> io::Result<VecDeque<_>> {
        let used = parts.iter().filter(|part| !part.is_empty());
        used.map(|part| Ok((part.offset()?, part.length()?))).collect()
    };
    let mut parts = read(&header.sparse)?;
    let mut more = header.is_extended();
    for _ in 0..MAX_PARTS / 21 {
        if !more {
            return Ok(Map { size: header.real_size()?, parts });
        }
        let mut block = GnuExtSparseHeader::new();
        tar.read_exact(block.as_mut_bytes())?;
        parts.extend(read(block.sparse())?);
        more = block.is_extended();
    }
    Err(malformed_map())
}

/// Reads the map that fills the first blocks of `body`: a count and then the parts, a number to a line.
pub(super) fn pax_map(size: u64, body: &mut impl Read) -> io::Result<Map> {
    let mut numbers: Vec<u64> = Vec::new();
    let mut digits = Vec::new();
    while numbers.len() < 2 * MAX_PARTS && digits.len() <= 20 {
        let mut block = [0; BLOCK as usize];
        body.read_exact(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                digits.push(byte);
                continue;
            }
            numbers.push(parse(&std::mem::take(&mut digits)).ok_or_else(malformed_map)?);
            if numbers.len() as u64 > numbers[0].saturating_mul(2) {
                return Ok(Map {
                    size,
                    parts: numbers[1..].chunks(2).map(|part| (part[0], part[1])).collect(),
                });
            }
        }
    }
    Err(malformed_map())
}

/// The whole file, with zeros in its holes.
pub(super) struct Sparse<R> {
    map: Map,
    stored: R,
    position: u64,
}

impl<R> Sparse<R> {
    pub(super) fn new(map: Map, stored: R) -> Self {
        Self { map, stored, position: 0 }
    }
}

impl<R: Read> Read for Sparse<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let parts = &mut self.map.parts;
        while parts.pop_front_if(|(offset, length)| *offset + *length <= self.position).is_some() {}
        let (offset, length) = parts.front().copied().unwrap_or((self.map.size, 0));
        let count = match offset.checked_sub(self.position) {
            Some(hole @ 1..) => io::repeat(0).take(hole).read(buffer)?,
            _ => (&mut self.stored).take(offset + length - self.position).read(buffer)?,
        };
        self.position += count as u64;
        Ok(count)
    }
}
