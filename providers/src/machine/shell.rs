//! Names in commands that a person pastes into a shell.

use std::ffi::OsStr;
use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;

/// Displays as one shell word, in printable ASCII.
pub struct Quoted<T>(pub T);

impl<T: AsRef<OsStr>> fmt::Display for Quoted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let word = self.0.as_ref();
        let bytes = word.as_bytes();
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-./:".contains(byte);
        let is_literal = |byte: &u8| matches!(byte, b' '..=b'~') && !b"'\\".contains(byte);
        if !bytes.is_empty() && bytes.iter().all(is_plain) {
            return word.display().fmt(f);
        }
        f.write_str(if bytes.iter().all(is_literal) { "'" } else { "$'" })?;
        for byte in bytes {
            if is_literal(byte) {
                f.write_char(char::from(*byte))?;
            } else {
                write!(f, "\\{byte:03o}")?;
            }
        }
        f.write_char('\'')
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    #[test]
    fn a_shell_reads_back_every_word_and_a_terminal_sees_only_text() {
        assert_eq!(Quoted("eth0.7").to_string(), "eth0.7");
        let every_byte: Vec<u8> = (1..=255).collect();
        let words: [&[u8]; 6] = [b"", b"a b", b"$(id);*", b"it's", b"\x1b7", &every_byte];
        for word in words {
            let quoted = Quoted(OsStr::from_bytes(word)).to_string();
            assert!(quoted.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{quoted}");
            let script = format!("printf %s {quoted}");
            assert_eq!(Command::new("bash").args(["-c", &script]).output().unwrap().stdout, word);
        }
    }
}
