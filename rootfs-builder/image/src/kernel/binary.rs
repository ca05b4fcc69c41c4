//! Just enough of the bzImage and ELF formats.

/// The ELF kernel inside a bzImage. Offsets are those of the x86 boot protocol, 2.08 or later.
pub(crate) fn unpack_bzimage(image: &[u8]) -> Option<Vec<u8>> {
    if image.get(0x202..0x206)? != b"HdrS" {
        return None;
    }
    let start = (number(image, 0x1f1, 1)? + 1) * 512 + number(image, 0x248, 4)?;
    // The payload's last four bytes are its unpacked size.
    let length = number(image, 0x24c, 4)?.checked_sub(4)?;
    let elf = zstd::decode_all(image.get(start..)?.get(..length)?).ok()?;
    elf.starts_with(b"\x7fELF").then_some(elf)
}

/// The names of the modules whose symbols `module` uses.
pub(crate) fn dependencies(module: &[u8]) -> Option<Vec<String>> {
    Some(info(module, "depends=").next()?.split_terminator(',').map(str::to_owned).collect())
}

/// The values of a module's fields that begin with `key`.
pub(crate) fn info<'a>(module: &'a [u8], key: &'a str) -> impl Iterator<Item = &'a str> {
    let fields = section(module, b".modinfo\0").unwrap_or_default().split(|&byte| byte == 0);
    fields.filter_map(move |field| str::from_utf8(field).ok()?.strip_prefix(key))
}

fn section<'a>(elf: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let mut headers = elf.get(number(elf, 0x28, 8)?..)?.chunks_exact(64).take(number(elf, 0x3c, 2)?);
    let contents = |header: &[u8]| elf.get(number(header, 0x18, 8)?..)?.get(..number(header, 0x20, 8)?);
    let names = contents(headers.clone().nth(number(elf, 0x3e, 2)?)?)?;
    let name_of = |header: &[u8]| names.get(number(header, 0, 4)?..);
    contents(headers.find(|header| name_of(header).is_some_and(|found| found.starts_with(name)))?)
}

/// Reads a little-endian number.
fn number(bytes: &[u8], offset: usize, width: usize) -> Option<usize> {
    Some(bytes.get(offset..offset + width)?.iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_payload_of_a_whole_bzimage() {
        let payload = zstd::encode_all(&b"\x7fELF kernel"[..], 1).unwrap();
        let mut image = vec![0; 3 * 512 + 7];
        image[0x1f1] = 2;
        image[0x248] = 7;
        image[0x24c] = payload.len() as u8 + 4;
        image[0x202..0x206].copy_from_slice(b"HdrS");
        assert_eq!(unpack_bzimage(&image), None);
        image.extend(payload);
        image.extend(b"size and a signature");
        assert_eq!(unpack_bzimage(&image).unwrap(), b"\x7fELF kernel");
    }
}
