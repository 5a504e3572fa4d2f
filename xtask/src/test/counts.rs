//! Counts tests from the output of their runners.

use std::fmt;
use std::iter::Sum;

/// How many tests passed, failed and were skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
}

impl Counts {
    /// Adds up the `test result:` lines that libtest and libtest-mimic print.
    pub fn from_output(output: &[u8]) -> Self {
        let text = String::from_utf8_lossy(output);
        text.lines().filter_map(Self::from_line).sum()
    }

    fn from_line(line: &str) -> Option<Self> {
        let (_verdict, figures) = line.strip_prefix("test result: ")?.split_once(". ")?;
        let mut figures = figures.split("; ");
        let mut next = |label| figures.next()?.strip_suffix(label)?.parse().ok();
        Some(Self {
            passed: next(" passed")?,
            failed: next(" failed")?,
            skipped: next(" ignored")?,
        })
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(counts: I) -> Self {
        counts.fold(Self::default(), |total, next| Self {
            passed: total.passed + next.passed,
            failed: total.failed + next.failed,
            skipped: total.skipped + next.skipped,
        })
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} skipped", self.passed, self.failed, self.skipped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn result_lines_add_up() {
        let output = b"running 5 tests\n\
            test result: ok. 3 passed; 0 failed; 2 ignored; 0 measured; 9 filtered out\n\
            \xff is not UTF-8\n\
            test result: FAILED. 10 passed; 1 failed; 4 ignored; 0 measured; 0 filtered out\n\
            test result: \x1b[32mok\x1b[0m. 1 passed; 0 failed; 0 ignored; 0 measured\n";
        let counts = Counts::from_output(output);
        assert_eq!(counts.to_string(), "14 passed, 1 failed, 6 skipped");
    }

    #[test]
    fn other_lines_count_nothing() {
        let output = b"test result::parses ... ok\n\
            expected test result: ok. 3 passed; 0 failed; 0 ignored\n\
            test result: ok. 3 passed; 0 fai";
        assert_eq!(Counts::from_output(output), Counts::default());
    }
}
