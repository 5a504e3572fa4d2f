//! The numbers and sizes of a command line.

use std::ops::RangeInclusive;

const TOO_LARGE: &str = "the number is too large";

/// A parser for a decimal or `0x` number in `range`.
pub fn number<T>(range: RangeInclusive<T>) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: TryFrom<u64> + PartialOrd + std::fmt::Display + Clone,
{
    move |text| {
        let value = T::try_from(integer(text.trim(), "a whole number, such as 100 or 0x64")?).ok();
        let value = value.filter(|value| range.contains(value));
        value.ok_or_else(|| format!("it must be from {} to {}", range.start(), range.end()))
    }
}

/// Parses a number of bytes, such as `4096`, `0x1000`, `64K` or `1MiB`. Units are powers of 1024.
pub fn size(text: &str) -> Result<u64, String> {
    const EXPECTED: &str = "a whole number of bytes, such as 4096, 0x1000, 64K or 1MiB";
    let text = text.trim().to_ascii_lowercase();
    if text.starts_with("0x") {
        return integer(&text, EXPECTED);
    }
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: u64 = match &text[digits.len()..] {
        "" | "b" => 1,
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "m" | "mb" | "mi" | "mib" => 1 << 20,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        _ => return Err(format!("expected {EXPECTED}")),
    };
    integer(digits.trim_end(), EXPECTED)?.checked_mul(unit).ok_or_else(|| TOO_LARGE.into())
}

/// A size in the largest unit that divides it, such as `64 KiB`.
pub fn show_size(bytes: u64) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let divides = |(shift, _): &(u32, _)| bytes != 0 && bytes.trailing_zeros() >= *shift;
    let (shift, unit) = units.into_iter().find(divides).unwrap_or((0, "B"));
    format!("{} {unit}", bytes >> shift)
}

fn integer(text: &str, expected: &str) -> Result<u64, String> {
    let parsed = match text.strip_prefix("0x").or(text.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    parsed.map_err(|error| match error.kind() {
        std::num::IntErrorKind::PosOverflow => TOO_LARGE.into(),
        _ => format!("expected {expected}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_type_them() {
        for text in ["65536", "65536B", "64K", "64k", "64 KiB", "64kB", " 0x10000", "0X10000"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        assert_eq!(size("1MiB"), Ok(1 << 20));
        assert_eq!(size("8G"), Ok(8 << 30));
        assert_eq!(size("0x1b"), Ok(27));
    }

    #[test]
    fn bad_sizes_are_refused() {
        for text in ["", "K", "-1", "1.5M", "4Q", "0x", "0x1K", "1é"] {
            assert!(size(text).unwrap_err().starts_with("expected"), "{text}");
        }
        for text in ["18446744073709551616", "17179869184G"] {
            assert_eq!(size(text).unwrap_err(), TOO_LARGE);
        }
    }

    #[test]
    fn numbers_keep_to_their_range() {
        let port = number(1..=u8::MAX);
        assert_eq!(port("0xff"), Ok(255));
        for text in ["0", "256"] {
            assert_eq!(port(text).unwrap_err(), "it must be from 1 to 255");
        }
    }
}
