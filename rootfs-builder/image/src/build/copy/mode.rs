//! The value of `--chmod`.

use serde::Serialize;

use crate::Error;
use crate::error::{invalid, printable};

const ALL: u16 = 0o7777;
const EXECUTE: u16 = 0o111;

/// Its JSON is part of a step's cache key.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Mode {
    Octal(u16),
    /// The form of chmod(1), such as `u=rwX,go-w`, with no umask.
    Symbolic(Vec<Change>),
}

#[derive(Serialize)]
pub(crate) struct Change {
    /// The bits that it may touch.
    who: u16,
    operator: char,
    letters: String,
}

impl Mode {
    pub(crate) fn parse(text: &str) -> Result<Self, Error> {
        let octal = u16::from_str_radix(text, 8).ok().filter(|&mode| mode <= ALL).map(Self::Octal);
        let symbolic = || {
            let clauses: Option<Vec<_>> = text.split(',').map(clause).collect();
            Some(Self::Symbolic(clauses?.into_iter().flatten().collect()))
        };
        octal.or_else(symbolic).ok_or_else(|| {
            invalid(format!("--chmod={} is not a mode; give one such as 755 or u+x", printable(text)))
        })
    }

    pub(crate) fn apply(&self, original: u16, is_folder: bool) -> u16 {
        let changes = match self {
            Self::Octal(mode) => return *mode,
            Self::Symbolic(changes) => changes,
        };
        changes.iter().fold(original, |mode, Change { who, operator, letters }| {
            let bits = |letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'x' => EXECUTE,
                'X' if is_folder || original & EXECUTE != 0 || *operator == '-' => EXECUTE,
                's' => 0o6000,
                't' => 0o1000,
                'u' => ((mode >> 6) & 7) * 0o111,
                'g' => ((mode >> 3) & 7) * 0o111,
                'o' => (mode & 7) * 0o111,
                _ => 0,
            };
            let bits = letters.chars().map(bits).fold(0, |all, bits| all | bits) & who;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => (mode & !who) | bits,
            }
        })
    }
}

/// Reads a clause such as `ug+w-x`.
fn clause(text: &str) -> Option<Vec<Change>> {
    let actions = text.trim_start_matches(['u', 'g', 'o', 'a']);
    let who = text[..text.len() - actions.len()].chars().map(|letter| match letter {
        'u' => 0o4700,
        'g' => 0o2070,
        'o' => 0o1007,
        _ => ALL,
    });
    let who = who.reduce(|all, bits| all | bits).unwrap_or(ALL);
    let mut changes = Vec::<Change>::new();
    for character in actions.chars() {
        match character {
            '+' | '-' | '=' => changes.push(Change { who, operator: character, letters: String::new() }),
            _ if "rwxXstugo".contains(character) => changes.last_mut()?.letters.push(character),
            _ => return None,
        }
    }
    Some(changes).filter(|changes| !changes.is_empty())
}

#[test]
fn symbolic_modes_agree_with_chmod() {
    use std::os::unix::fs::PermissionsExt;

    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    std::fs::write(&file, "").unwrap();
    for text in ["+x", "u=rwX,go=rX", "a-w,u+w", "g=u", "o=", "ug+s", "+t", "go+w-r", "=r", "640"] {
        for (path, before) in [(&*file, 0o640), (&*file, 0o751), (folder.path(), 0o700)] {
            std::fs::set_permissions(path, PermissionsExt::from_mode(before)).unwrap();
            let mut chmod = std::process::Command::new("sh");
            assert!(
                chmod.args(["-c", r#"umask 0; chmod "$0" "$1""#, text]).arg(path).status().unwrap().success()
            );
            let expected = path.metadata().unwrap().permissions().mode() as u16 & ALL;
            assert_eq!(Mode::parse(text).unwrap().apply(before as u16, path != file), expected, "{text}");
        }
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700)).unwrap();
    }
    for text in ["", "888", "17777", "u", "x", "u+q", "u+x,"] {
        assert!(Mode::parse(text).is_err(), "{text}");
    }
}
