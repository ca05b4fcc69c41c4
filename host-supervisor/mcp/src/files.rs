//! The tools that read, write and edit files.

use std::path::{Path, PathBuf};

use airlock_client::Files;
use airlock_common::error::{Result, error};
use airlock_common::units::{self, MIB};
use airlock_protocol::guest::file_work::{Kind, Range};

use crate::lines::Lines;
use crate::session::Session;
use crate::timeout::with_timeout;
use crate::tools::{Edit, Read, Write};

const MAX_EDIT_BYTES: u64 = 16 * MIB;

async fn locate(session: &Session, sandbox: &Option<String>, path: &str) -> Result<(Files, PathBuf)> {
    if path.is_empty() {
        return Err(error!(Invalid, "path is empty; name a file"));
    }
    let files = session.find(sandbox).await?.sandbox.files().user(session.user.clone());
    Ok((files, Path::new(&session.workdir).join(path)))
}

pub async fn read(session: &Session, read: Read) -> Result<String> {
    let (files, path) = locate(session, &read.sandbox, &read.path).await?;
    let first = read.first_line.map_or(1, u64::from);
    let count = read.line_count.map_or(u64::MAX, u64::from);
    let mut lines = Lines::new(first, count, session.limits.max_output);
    with_timeout(async {
        let mut job = files.start(&path, Kind::Read(Range::default())).await?;
        while job.next_data().await?.is_some_and(|data| lines.push(&data)) {}
        Ok(())
    })
    .await?;
    lines.into_text()
}

pub async fn write(session: &Session, write: Write) -> Result<String> {
    let (files, path) = locate(session, &write.sandbox, &write.path).await?;
    let _guard = session.write_lock.lock().await;
    with_timeout(files.write(&path, &write.content)).await?;
    Ok(format!("wrote {} bytes", write.content.len()))
}

pub async fn edit(session: &Session, edit: Edit) -> Result<String> {
    let (files, path) = locate(session, &edit.sandbox, &edit.path).await?;
    let _guard = session.write_lock.lock().await;
    let mut data = Vec::new();
    if with_timeout(files.download(&path, ..=MAX_EDIT_BYTES, &mut data)).await? > MAX_EDIT_BYTES {
        return Err(error!(
            Exhausted,
            "the file is over {}; edit it with a command",
            units::size(MAX_EDIT_BYTES)
        ));
    }
    let mut text = String::from_utf8(data)
        .map_err(|_| error!(Invalid, "the file is not UTF-8; edit it with a command"))?;
    let start = find_once(&text, &edit.old_text)?;
    text.replace_range(start..start + edit.old_text.len(), &edit.new_text);
    with_timeout(files.write(&path, &text)).await?;
    Ok(format!("edited at line {}", line_at(&text, start)))
}

fn line_at(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

fn find_once(text: &str, wanted: &str) -> Result<usize> {
    if wanted.is_empty() {
        return Err(error!(Invalid, "old_text is empty; to make a file, use write_file"));
    }
    match text.find(wanted).zip(text.rfind(wanted)) {
        None => Err(error!(NotFound, "old_text is not in the file; it must match exactly, white space too")),
        Some((first, last)) if first == last => Ok(first),
        Some((first, last)) => Err(error!(
            Invalid,
            "old_text occurs more than once, first at line {} and last at line {}; give more of what is around it",
            line_at(text, first),
            line_at(text, last)
        )),
    }
}

#[test]
fn an_edit_needs_exactly_one_match() {
    let refusal = |text, wanted| find_once(text, wanted).unwrap_err().to_string();
    assert_eq!(find_once("a\nbé\n", "é").unwrap(), 3);
    assert!(refusal("a\nb\na", "a").contains("first at line 1 and last at line 3"));
    assert!(refusal("aaa", "aa").contains("more than once"));
    assert!(refusal("a", "b").contains("not in the file") && refusal("", "").contains("is empty"));
}
