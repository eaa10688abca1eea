//! Exact decimals, held as whole millionths.

/// One, in millionths.
pub const ONE: i64 = 1_000_000;
/// The largest value either side of zero, so that the difference of any two fits 64 bits.
pub const MAX: i64 = 4_000_000_000_000 * ONE;

const PLACES: i64 = 6;

/// Why a text is not a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum DecimalError {
    #[error("is not a number")]
    Malformed,
    #[error("is over the limit of 4,000,000,000,000")]
    TooLarge,
}

/// Reads text such as `-12.5`, `.5` or `4e+05`, rounding half to even.
pub fn parse(text: &[u8]) -> Result<i64, DecimalError> {
    parse_plain(text).map_or_else(|| parse_any(text), Ok)
}

/// Nearly every value is digits with perhaps a point, and needs no rounding.
#[inline]
fn parse_plain(text: &[u8]) -> Option<i64> {
    const SCALES: [u64; 7] = [1_000_000, 100_000, 10_000, 1000, 100, 10, 1];
    const LONGEST: usize = 19;
    if !matches!(text, [b'0'..=b'9', ..]) || text.len() > LONGEST {
        return None;
    }
    let (mut digits, mut places) = (0_u64, None);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + u64::from(byte - b'0'),
            b'.' if places.is_none() => places = Some(text.len() - at - 1),
            _ => return None,
        }
    }
    let value = digits.checked_mul(*SCALES.get(places.unwrap_or(0))?)?;
    (value <= MAX as u64).then_some(value as i64)
}

fn parse_any(text: &[u8]) -> Result<i64, DecimalError> {
    let (negative, text) = split_sign(text);
    let (whole, rest) = split_digits(text);
    let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), split_digits);
    let exponent = match rest {
        _ if whole.is_empty() && fraction.is_empty() => return Err(DecimalError::Malformed),
        [] => 0,
        [b'e' | b'E', exponent @ ..] => parse_exponent(exponent)?,
        _ => return Err(DecimalError::Malformed),
    };

    // How many digits, counted from the first, are worth a millionth or more.
    let kept = whole.len() as i64 + exponent + PLACES;
    let mut digits = whole.iter().chain(fraction).map(|digit| i64::from(digit - b'0'));
    let mut value = 0_i64;
    for _ in 0..kept {
        match digits.next() {
            None if value == 0 => break,
            _ if value > MAX / 10 => return Err(DecimalError::TooLarge),
            digit => value = value * 10 + digit.unwrap_or(0),
        }
    }
    if let Some(first_dropped) = digits.next().filter(|_| kept >= 0) {
        value += i64::from(first_dropped > 5 || first_dropped == 5 && (value % 2 == 1 || digits.any(|d| d != 0)));
    }
    match value {
        ..=MAX if negative => Ok(-value),
        ..=MAX => Ok(value),
        _ => Err(DecimalError::TooLarge),
    }
}

/// The shortest exact text, without an exponent.
pub fn format(millionths: impl Into<i128>) -> String {
    let millionths: i128 = millionths.into();
    let sign = if millionths < 0 { "-" } else { "" };
    let (size, one) = (millionths.unsigned_abs(), ONE as u128);
    let text = format!("{sign}{}.{:06}", size / one, size % one);
    text.trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// `value * numerator / denominator`, rounded half to even. The denominator is positive.
pub fn scale(value: i64, numerator: i64, denominator: i64) -> i128 {
    let (product, denominator) = (i128::from(value) * i128::from(numerator), i128::from(denominator));
    let (floor, twice_rest) = (product.div_euclid(denominator), 2 * product.rem_euclid(denominator));
    floor + i128::from(twice_rest > denominator || twice_rest == denominator && floor % 2 != 0)
}

fn split_sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [sign @ (b'-' | b'+'), rest @ ..] => (*sign == b'-', rest),
        _ => (false, text),
    }
}

fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

fn parse_exponent(text: &[u8]) -> Result<i64, DecimalError> {
    let (negative, text) = split_sign(text);
    let (digits @ [_, ..], []) = split_digits(text) else { return Err(DecimalError::Malformed) };
    let size = digits.iter().fold(0, |size, digit| (size * 10 + i64::from(digit - b'0')).min(i32::MAX.into()));
    Ok(if negative { -size } else { size })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_short_way_gives_what_the_long_way_does() {
        let (mut random, mut plain) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let text: Vec<u8> = (0..random.usize(..22)).map(|_| b"00112345678999.."[random.usize(..16)]).collect();
            plain += usize::from(parse_plain(&text).is_some());
            assert_eq!(parse(&text), parse_any(&text), "{}", text.escape_ascii());
        }
        assert!(plain > 5000, "{plain}");
    }

    #[test]
    fn text_is_rounded_once_half_to_even() {
        for (text, millionths) in [
            ("12.5", 12_500_000),
            ("-.5", -500_000),
            ("+7.", 7_000_000),
            ("4e+05", 400_000 * ONE),
            ("1234E-3", 1_234_000),
            ("0.0000005", 0),
            ("0.0000015", 2),
            ("0.00000050000000000000000001", 1),
            ("-0.0000025", -2),
            ("6e-7", 1),
            ("6e-8", 0),
            ("0e99999999999999999999", 0),
            ("000000000000000000000001", ONE),
            ("4000000000000", MAX),
        ] {
            assert_eq!(parse(text.as_bytes()), Ok(millionths), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", "-", ".", "e5", "1e", "1e+", "1,5", "1 ", "NaN", "inf", "1.2.3", "0x10", "--1"] {
            assert_eq!(parse(text.as_bytes()), Err(DecimalError::Malformed), "{text}");
        }
        for text in ["4000000000000.000001", "-1e13", "1e99999999999999999999", "99999999999999999999999"] {
            assert_eq!(parse(text.as_bytes()), Err(DecimalError::TooLarge), "{text}");
        }
    }

    #[test]
    fn formatted_values_read_back() {
        assert_eq!([format(0), format(100 * ONE), format(-1), format(1_250_000)], ["0", "100", "-0.000001", "1.25"]);
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..10_000 {
            let value = random.i64(-MAX..=MAX) >> random.u32(..60);
            assert_eq!(parse(format(value).as_bytes()), Ok(value));
        }
    }

    #[test]
    fn scaling_rounds_half_to_even() {
        assert_eq!([-3, -1, 1, 3, 5].map(|value| scale(value, 1, 2)), [-2, 0, 0, 2, 2]);
    }
}
