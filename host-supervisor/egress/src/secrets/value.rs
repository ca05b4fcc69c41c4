//! Checks a secret's value as people paste and save it. No error here holds any of the value.

use airlock_common::error::{Result, error};
use aws_credential_types::Credentials;
use serde::Deserialize;

pub const MAX_VALUE_BYTES: usize = 16 << 10;

/// Drops a byte order mark and the white space around the text.
pub fn decode(bytes: &[u8]) -> Result<&str> {
    if bytes.len() > MAX_VALUE_BYTES {
        return Err(error!(Invalid, "its value is over 16 KiB; give only the key"));
    }
    if bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff") {
        return Err(error!(Invalid, "its value is UTF-16, not UTF-8; save it as UTF-8"));
    }
    let text = str::from_utf8(bytes).map_err(|error| {
        let at = error.valid_up_to() + 1;
        error!(
            Invalid,
            "its value is not UTF-8, at byte {at}; save it as UTF-8, or encode a binary key as text"
        )
    })?;
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Err(error!(Invalid, "its value is empty; give one line of text"));
    }
    Ok(text)
}

/// Refuses characters that get into a copied key unseen, and that no server would accept.
pub fn check_line(text: &str) -> Result<()> {
    let name_of = |character: char| match character {
        ' ' | '\t' => None,
        '\u{200b}' | '\u{feff}' => Some("a zero-width space"),
        '\u{a0}' | '\u{202f}' => Some("a no-break space"),
        '\u{ad}' => Some("a soft hyphen"),
        '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}' => {
            Some("an invisible mark")
        }
        _ if character.is_control() => Some("a control character"),
        _ if character.is_whitespace() => Some("an unusual space"),
        _ => None,
    };
    if text.contains(['\n', '\r']) {
        return Err(error!(Invalid, "its value has several lines; give one line of text"));
    }
    match text.chars().zip(1..).find_map(|(character, at)| Some((name_of(character)?, character, at))) {
        None => Ok(()),
        Some((name, character, at)) => Err(error!(
            Invalid,
            "its value has {name} (U+{:04X}) at character {at}; remove that, or copy the key again as plain text",
            u32::from(character)
        )),
    }
}

/// `aws configure export-credentials` and every `credential_process` print this.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Exported {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
}

pub fn aws_credentials(text: &str) -> Result<Credentials> {
    let from_line = || {
        let mut parts = text.splitn(3, ':').map(String::from);
        Some(Exported {
            access_key_id: parts.next()?,
            secret_access_key: parts.next()?,
            session_token: parts.next(),
        })
    };
    let exported = if text.starts_with('{') { serde_json::from_str(text).ok() } else { from_line() };
    let is_whole = |keys: &Exported| !keys.access_key_id.is_empty() && !keys.secret_access_key.is_empty();
    let Exported { access_key_id, secret_access_key, session_token } = exported.filter(is_whole).ok_or_else(|| {
        error!(Invalid, "its value is not AWS credentials; give KEY_ID:SECRET_KEY[:SESSION_TOKEN], or the JSON of `aws configure export-credentials`")
    })?;
    let session_token = session_token.filter(|token| !token.is_empty());
    check_line(&format!(
        "{access_key_id}:{secret_access_key}:{}",
        session_token.as_deref().unwrap_or_default()
    ))?;
    Ok(Credentials::new(access_key_id, secret_access_key, session_token, None, "airlock"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bad_value_gets_its_cause() {
        let checked =
            |bytes: &[u8]| decode(bytes).and_then(|text| check_line(text).map(|()| text.to_owned()));
        assert_eq!(checked("\u{feff} hush é\r\n".as_bytes()).unwrap(), "hush é");
        for (bytes, cause) in [
            (&b"hush\xe9"[..], "not UTF-8, at byte 5"),
            (b"\xff\xfeh\0", "UTF-16"),
            (b"h\0u\0", "control character (U+0000) at character 2"),
            (b" \n", "empty"),
            (b"hush\nhush", "several lines"),
            ("hush\u{200b}\n".as_bytes(), "zero-width space (U+200B) at character 5"),
            ("hush\u{a0}x".as_bytes(), "no-break space"),
            (&[b'x'; MAX_VALUE_BYTES + 1], "over 16 KiB"),
        ] {
            let message = checked(bytes).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("hush"), "{message}");
        }
    }

    #[test]
    fn aws_credentials_come_as_a_line_or_as_json() {
        let json = "{\r\n\"Version\": 1, \"AccessKeyId\": \"id\", \"SecretAccessKey\": \"a/b\", \"SessionToken\": \"t=\"}";
        for (text, token) in
            [("id:a/b", None), ("id:a/b:", None), ("id:a/b:t=", Some("t=")), (json, Some("t="))]
        {
            let keys = aws_credentials(text).unwrap();
            assert_eq!(
                (keys.access_key_id(), keys.secret_access_key(), keys.session_token()),
                ("id", "a/b", token)
            );
        }
        for text in ["id", "id:", ":key", "{\"AccessKeyId\": \"id\"}", "id:key\u{200b}"] {
            assert!(aws_credentials(text).is_err(), "{text}");
        }
    }
}
