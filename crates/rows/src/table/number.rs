//! Exact arithmetic on the text of a number, to tell whether it fits a type.

/// Every power of ten up to here is exactly a double.
const POWERS_OF_TEN: [f64; 19] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16,
    1e17, 1e18,
];

/// A decimal of at most 15 digits as a double, whose shortest form it always is.
#[inline(always)]
pub(super) fn short_double(unscaled: i128, scale: u8) -> Option<f64> {
    let power = POWERS_OF_TEN.get(usize::from(scale))?;
    (unscaled.unsigned_abs() < 1_000_000_000_000_000).then(|| unscaled as i64 as f64 / power)
}

/// Writes a number such as `1.234,5` as `1234.5`. Whatever parts its thousands must part them all.
pub(super) fn with_decimal_point(text: &str) -> Option<String> {
    let (whole, fraction) = text.split_once(',').map_or((text, None), |it| (it.0, Some(it.1)));
    let mut groups = whole.split(['.', ' ', '\u{A0}', '\u{202F}', '\'']);
    let mut plain = groups.next()?.to_owned();
    let first = split_sign(&plain).1;
    let may_group = (1..=3).contains(&first.len()) && !first.starts_with('0');
    for group in groups {
        (may_group && group.len() == 3).then(|| plain.push_str(group))?;
    }
    plain.extend(fraction.into_iter().flat_map(|it| [".", it]));
    Some(plain)
}

/// A number as its significant digits times a power of ten.
pub struct Digits<'a> {
    /// Never set for zero.
    pub is_negative: bool,
    /// The digits before and after the point, with no zero at either end of the two together.
    parts: [&'a str; 2],
    pub exponent: i64,
    /// What followed its `e`.
    pub written_power: i64,
    /// How many decimal places it was written with.
    pub written_places: i64,
}

impl<'a> Digits<'a> {
    /// Takes JSON's numbers, and also a plus sign, leading zeros and a bare point, as XML has them.
    pub fn parse(text: &'a str) -> Option<Self> {
        Self::parse_unscaled(text, 0)
    }

    /// The number in `text` divided by ten to the power `scale`.
    pub fn parse_unscaled(text: &'a str, scale: u8) -> Option<Self> {
        let all_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        let (negative, unsigned) = split_sign(text);
        let (mantissa, power) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        let (shrinks, power) = split_sign(power);
        let has_digits = whole.len() + fraction.len() > 0 && !power.is_empty();
        if !(has_digits && all_digits(whole) && all_digits(fraction) && all_digits(power)) {
            return None;
        }
        let power = i64::from(power.parse().unwrap_or(u32::MAX));
        let written_power = if shrinks { -power } else { power };
        let mut exponent = written_power - i64::from(scale);
        let written_places = (fraction.len() as i64 - exponent).max(0);
        let (mut whole, mut fraction) =
            (whole.trim_start_matches('0'), fraction.trim_end_matches('0'));
        exponent -= fraction.len() as i64;
        if whole.is_empty() {
            fraction = fraction.trim_start_matches('0');
        } else if fraction.is_empty() {
            let trimmed = whole.trim_end_matches('0');
            exponent += (whole.len() - trimmed.len()) as i64;
            whole = trimmed;
        }
        let is_zero = whole.is_empty() && fraction.is_empty();
        Some(Self {
            is_negative: negative && !is_zero,
            parts: [whole, fraction],
            exponent: if is_zero { 0 } else { exponent },
            written_power,
            written_places,
        })
    }

    /// The significant digits, in ASCII.
    pub fn digits(&self) -> impl Iterator<Item = u8> {
        self.parts.iter().flat_map(|part| part.bytes())
    }

    /// How many significant digits it has.
    pub fn precision(&self) -> i64 {
        (self.parts[0].len() + self.parts[1].len()) as i64
    }

    /// The number times ten to the power `scale`, if that is a whole number.
    pub fn exact(&self, scale: u8) -> Option<i128> {
        self.floor(scale).filter(|_| self.exponent + i64::from(scale) >= 0)
    }

    /// The number times ten to the power `scale`, rounded down.
    pub(super) fn floor(&self, scale: u8) -> Option<i128> {
        let shift = self.exponent + i64::from(scale);
        let kept = usize::try_from(self.precision() + shift.min(0)).unwrap_or(0);
        let add = |sum: i128, digit: u8| sum.checked_mul(10)?.checked_add((digit - b'0').into());
        let magnitude = self.digits().take(kept).try_fold(0, add)?;
        let magnitude =
            magnitude.checked_mul(10_i128.checked_pow(shift.max(0).try_into().ok()?)?)?;
        Some(if self.is_negative { -magnitude - i128::from(shift < 0) } else { magnitude })
    }

    /// The number times ten to the power `scale`, to the nearest whole number.
    pub(super) fn rounded(&self, scale: u8) -> Option<i128> {
        let kept = usize::try_from(self.precision() + self.exponent + i64::from(scale));
        let is_up = kept.is_ok_and(|kept| self.digits().nth(kept).is_some_and(|it| it >= b'5'));
        let magnitude = Self { is_negative: false, ..*self }.floor(scale)? + i128::from(is_up);
        Some(if self.is_negative { -magnitude } else { magnitude })
    }

    /// Whether the shortest text of `value` is this same number.
    pub(super) fn is_shortest_form_of(&self, value: impl lexical_core::ToLexical) -> bool {
        let mut buffer = [0; lexical_core::BUFFER_SIZE];
        let text = std::str::from_utf8(lexical_core::write(value, &mut buffer));
        text.ok().and_then(Digits::parse).is_some_and(|shortest| shortest == *self)
    }
}

impl PartialEq for Digits<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.is_negative, self.exponent) == (other.is_negative, other.exponent)
            && self.digits().eq(other.digits())
    }
}

fn split_sign(text: &str) -> (bool, &str) {
    (text.starts_with('-'), text.strip_prefix(['-', '+']).unwrap_or(text))
}
