//! Writes shell scripts whose words reach the program byte for byte.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

/// A POSIX shell script.
#[derive(Default)]
pub struct Script(Vec<u8>);

impl Script {
    /// Adds `code` as it is.
    pub fn code(&mut self, code: &str) {
        self.line(code, [""; 0]);
    }

    /// Adds a line: `code` as it is, then each of `words` quoted.
    pub fn line(&mut self, code: &str, words: impl IntoIterator<Item: AsRef<OsStr>>) {
        self.0.extend(code.as_bytes());
        for word in words {
            self.0.extend(b" '");
            for &byte in word.as_ref().as_bytes() {
                match byte {
                    b'\'' => self.0.extend(br"'\''"),
                    _ => self.0.push(byte),
                }
            }
            self.0.push(b'\'');
        }
        self.0.push(b'\n');
    }

    /// The script's text.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_back_every_word_unchanged() {
        let every_byte: Vec<u8> = (1..=255).collect();
        let words: [&[u8]; 9] = [
            b"",
            b"two words",
            b"it's",
            b"''",
            b"$HOME `id` $(id)",
            b"*",
            b"line\nbreak\n",
            b"back\\",
            &every_byte,
        ];
        let mut script = Script::default();
        script.line(r"printf '%s\0'", words.map(OsStr::from_bytes));

        let output = Command::new("sh")
            .arg("-c")
            .arg(OsStr::from_bytes(script.as_bytes()))
            .output()
            .unwrap();
        let expected = words.map(|word| [word, b"\0"].concat()).concat();
        assert_eq!(output.stdout, expected);
    }
}
